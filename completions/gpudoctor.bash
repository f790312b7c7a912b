# bash completion for gpudoctor. Source it; bash-completion is not needed. `make generated` writes this file.
# shellcheck shell=bash

_gpudoctor() {
    local program=${1/#\~\//$HOME/} word=$2 previous=$3 flags='' values='' n
    COMPREPLY=()
    # Bash splits --flag=value into three words.
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

    if ((COMP_CWORD == 1)); then
        flags='--json --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --causes --help --version' values=commands
    else
        case ${COMP_WORDS[1]} in
        glance | -* | [0-9]*)
            flags='--json --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --causes --help'
            case $previous in
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --causes) values=files ;;
            --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=pids ;;
            esac
            ;;
        why-hang)
            flags='--window --save --watch --hang-after --native --faulthandler --ras --notify --json --html --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --causes --help'
            case $previous in
            --save) values=files ;;
            --notify) values=programs ;;
            --html) values=files ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --causes) values=files ;;
            --window | --hang-after | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=pids ;;
            esac
            ;;
        why-slow)
            flags='--window --save --json --html --speedscope --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --causes --help'
            case $previous in
            --save) values=files ;;
            --html) values=files ;;
            --speedscope) values=files ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --causes) values=files ;;
            --window | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=pids ;;
            esac
            ;;
        why-oom)
            flags='--window --save --json --html --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --help'
            case $previous in
            --save) values=files ;;
            --html) values=files ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --window | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=pids ;;
            esac
            ;;
        stacks)
            flags='--all --native --faulthandler --json --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --help'
            case $previous in
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=pids ;;
            esac
            ;;
        explain)
            flags='--slurm-job --k8s --namespace --context --container --json --html --speedscope --scrub --keep-text --causes --help'
            case $previous in
            --html) values=files ;;
            --speedscope) values=files ;;
            --scrub) values=files ;;
            --causes) values=files ;;
            --slurm-job | --k8s | --namespace | --context | --container) return ;;
            *) values=files ;;
            esac
            ;;
        run)
            flags='--max-restarts --hang-after --stall-limit --restart-delay --stop-code --evidence --guard-forks --ras --notify --causes --help'
            case $previous in
            --evidence) values=folders ;;
            --notify) values=programs ;;
            --causes) values=files ;;
            --max-restarts | --hang-after | --stall-limit | --restart-delay | --stop-code) return ;;
            *) values=programs ;;
            esac
            ;;
        fds)
            flags='--gpu --user --pids --json --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --help'
            case $previous in
            --user) values=users ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --gpu | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            *) values=devices ;;
            esac
            ;;
        reap)
            flags='--dry-run --yes -y --gpu --user --job --grace --json --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --help'
            case $previous in
            --user) values=users ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --gpu | --job | --grace | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            esac
            ;;
        contexts)
            flags='--json --help'
            values=pids
            ;;
        fuser)
            flags='--help'
            values=devices
            ;;
        preflight)
            flags='--master-addr --master-port --backend --python --env --no-all-reduce --timeout --json --html --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --help'
            case $previous in
            --python) values=files ;;
            --html) values=files ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --master-addr | --master-port | --backend | --env | --timeout | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            esac
            ;;
        check)
            flags='--hang-after --watch --prometheus --json --html --slurm-job --hosts --hostfile --k8s --namespace --context --container --debug-container --exec --remote-command --send --node-timeout --fan-out --causes --help'
            case $previous in
            --html) values=files ;;
            --hosts) values=hosts ;;
            --hostfile) values=files ;;
            --exec) values=programs ;;
            --remote-command) values=programs ;;
            --send) values=files ;;
            --causes) values=files ;;
            --hang-after | --watch | --slurm-job | --k8s | --namespace | --context | --container | --debug-container | --node-timeout | --fan-out) return ;;
            esac
            ;;
        cuda-root)
            flags='--python --print --export --json --help'
            case $previous in
            --python) values=files ;;
            esac
            ;;
        causes)
            flags='--json --causes --help'
            case $previous in
            --causes) values=files ;;
            *) values=causes ;;
            esac
            ;;
        demo)
            flags='--list --json --help'
            values=demos
            ;;
        esac
    fi

    for ((n = 2; n < COMP_CWORD; n++)); do
        [[ ${COMP_WORDS[n]} == -- ]] || continue
        flags=''
        if [[ ${COMP_WORDS[1]} == run ]]; then
            values=programs
            ((n + 1 < COMP_CWORD)) && values=files
        fi
        break
    done

    local -a ask
    [[ $flags && ($word == -* || ! $values) ]] && values=flags
    [[ $values == devices && $word ]] && values=files
    case $values in
    flags) ask=(-W "$flags") ;;
    commands) compopt -o default; ask=(-W 'glance why-hang why-slow why-oom stacks explain run fds reap contexts fuser preflight check cuda-root causes demo') ;;
    causes) ask=(-W '
        dataloader-wait checkpoint-wait compile-wait shutdown-wait rendezvous-wait collective-wait
        collective-mismatch gpu-sync-wait file-io network-io file-lock lock-wait child-wait stdin-wait
        stdout-blocked ipc-wait stopped busy-loop sleep engine-stalled gpu-hardware cuda-oom
        cuda-context-corrupt watchdog-stuck driver-shutdown fork-after-cuda device-busy duplicate-gpu
        arch-mismatch abi-mismatch fabric-unavailable driver-mismatch cuda-root-missing bad-device
        resource-limit bad-checkpoint shm-exhausted host-oom disk-full storage-error dataloader-timeout
        dataloader-worker-died time-limit preempted sigkill native-crash loss-nan user-exception port-in-use
        network-error rendezvous-failed collective-timeout peer-died ended-from-outside harmless-noise
        slow-rank uneven-work input-bound blocking-call gc-pauses cpu-starved slow-checkpoint gpu-throttled
        memory-leak worker-copies fragmentation crowded-out tight-fit node-missing duplicate-node-rank
        unlike-world-size unlike-run-id wrong-master-port wrong-master-address master-unreachable no-master
        master-port-taken master-port-blocked peer-ports-blocked loopback-host-name wrong-interface
        large-packets-lost nodes-differ all-reduce-failed slow-link orphan-holder leaked-memory
        unaccounted-memory doubtful-holder unkillable-holder stray-context ranks-share-gpu
        driver-unavailable xid bad-link p2p-blocked shm-pressure descriptor-pressure cuda-variable-invalid
        cuda-pick-broken cuda-picks-differ nvcc-broken cuda-torch-mismatch libcuda-shadowed') ;;
    demos) ask=(-W '
        stalled-worker forked-lock mismatch send-cycle lost-link wrong-world-size endless-kernel
        stalled-file silent-server held-lock stale-build-lock lock-order stuck-compiler stalled-checkpoint
        stuck-child stuck-exit forgotten-breakpoint full-pipe silent-helper stopped-rank endless-loop
        endless-poll transitive healthy slow-input slow-pipeline solo-evaluation slow-rank uneven-work
        input-bound blocking-call gc-pauses cpu-starved slow-checkpoint memory-leak') ;;
    pids) ask=(-W "$("$program" job-pids 2>/dev/null | cut -f 1)") ;;
    users) ask=(-u) ;;
    hosts) ask=(-A hostname) ;;
    programs) ask=(-c) ;;
    folders) compopt -o dirnames; return ;;
    files) compopt -o default; return ;;
    devices) ask=(-G '/dev/nvidia*') ;;
    *) return ;;
    esac
    mapfile -t COMPREPLY < <(compgen "${ask[@]}" -- "$word")
}

complete -F _gpudoctor gpudoctor
