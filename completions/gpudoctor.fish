# fish completion for gpudoctor. Put it in ~/.config/fish/completions. `make generated` writes this file.

function __gpudoctor_in --argument-names name
    set -l words (commandline -opc)
    test "$words[2]" = "$name"
end

function __gpudoctor_flags_of --argument-names name
    set -l words (commandline -opc)
    string match -qr -- '^(-|[0-9]|$)' "$words[2]"; and set words[2] glance
    test "$words[2]" = "$name"; and not contains -- -- $words
end

function __gpudoctor_pids
    set -l program (string replace -r '^~/' $HOME/ -- (commandline -opc)[1])
    command -q $program; and $program job-pids 2>/dev/null
end

function __gpudoctor_devices
    set -l word (commandline -ct)
    set -l devices /dev/nvidia*
    test -z "$word"; and string join \n -- $devices; or __fish_complete_path $word
end

function __gpudoctor_job
    set -l words (commandline -opc)
    set -l dashes (contains -i -- -- $words); or return
    set -e words[1..$dashes]
    complete -C (string join ' ' -- (string escape -- $words) (commandline -ct))
end

function __gpudoctor_causes
    printf '%s\t%s\n' dataloader-wait 'A rank is waiting for its DataLoader'
    printf '%s\t%s\n' checkpoint-wait 'A checkpoint is not getting written or read'
    printf '%s\t%s\n' compile-wait 'A rank is waiting for a compiler'
    printf '%s\t%s\n' shutdown-wait 'A rank cannot finish exiting'
    printf '%s\t%s\n' rendezvous-wait 'The ranks have not all joined'
    printf '%s\t%s\n' collective-wait 'Ranks are waiting in a collective'
    printf '%s\t%s\n' collective-mismatch 'Ranks are waiting for each other in different collectives'
    printf '%s\t%s\n' gpu-sync-wait 'A rank is waiting for its GPU'
    printf '%s\t%s\n' file-io 'A file operation does not return'
    printf '%s\t%s\n' network-io 'A server does not answer'
    printf '%s\t%s\n' file-lock 'A lock file is not released'
    printf '%s\t%s\n' lock-wait 'A lock in memory is not released'
    printf '%s\t%s\n' child-wait 'A child process does not finish'
    printf '%s\t%s\n' stdin-wait 'A prompt is waiting for input'
    printf '%s\t%s\n' stdout-blocked 'Nobody is reading the job'"'"'s output'
    printf '%s\t%s\n' ipc-wait 'A message from another process of the job does not come'
    printf '%s\t%s\n' stopped 'A process is stopped'
    printf '%s\t%s\n' busy-loop 'A rank is computing and reaches no collective'
    printf '%s\t%s\n' sleep 'A rank is sleeping'
    printf '%s\t%s\n' engine-stalled 'A server has work outstanding and completes no step'
    printf '%s\t%s\n' gpu-hardware 'A GPU has a hardware fault'
    printf '%s\t%s\n' cuda-oom 'A GPU ran out of memory'
    printf '%s\t%s\n' cuda-context-corrupt 'A kernel faulted and ruined its CUDA context'
    printf '%s\t%s\n' watchdog-stuck 'torch'"'"'s NCCL watchdog stopped answering'
    printf '%s\t%s\n' driver-shutdown 'CUDA was called after its runtime had unloaded'
    printf '%s\t%s\n' fork-after-cuda 'A forked child used CUDA'
    printf '%s\t%s\n' device-busy 'A GPU in exclusive mode was already taken'
    printf '%s\t%s\n' duplicate-gpu 'Two ranks chose the same GPU'
    printf '%s\t%s\n' arch-mismatch 'The code was not built for this GPU'
    printf '%s\t%s\n' abi-mismatch 'An extension was built for another torch or CUDA'
    printf '%s\t%s\n' fabric-unavailable 'A GPU has not joined its NVSwitch fabric'
    printf '%s\t%s\n' driver-mismatch 'The NVIDIA driver does not fit the CUDA build'
    printf '%s\t%s\n' cuda-root-missing 'The CUDA toolkit was not found'
    printf '%s\t%s\n' bad-device 'The job asked for a GPU that is not there'
    printf '%s\t%s\n' resource-limit 'A process reached one of its limits'
    printf '%s\t%s\n' bad-checkpoint 'A checkpoint is cut off or damaged'
    printf '%s\t%s\n' shm-exhausted 'Shared memory ran out'
    printf '%s\t%s\n' host-oom 'Host memory (RAM) ran out'
    printf '%s\t%s\n' disk-full 'A disk or quota is full'
    printf '%s\t%s\n' storage-error 'The storage failed under the job'
    printf '%s\t%s\n' dataloader-timeout 'A DataLoader timed out'
    printf '%s\t%s\n' dataloader-worker-died 'A DataLoader worker died'
    printf '%s\t%s\n' time-limit 'The job reached its time limit'
    printf '%s\t%s\n' preempted 'The job was preempted'
    printf '%s\t%s\n' sigkill 'A process was killed with SIGKILL'
    printf '%s\t%s\n' native-crash 'Native code crashed'
    printf '%s\t%s\n' loss-nan 'The loss turned NaN or infinite'
    printf '%s\t%s\n' user-exception 'The program raised an exception'
    printf '%s\t%s\n' port-in-use 'The rendezvous port was taken'
    printf '%s\t%s\n' network-error 'The network between ranks failed'
    printf '%s\t%s\n' rendezvous-failed 'The ranks could not connect to each other'
    printf '%s\t%s\n' collective-timeout 'A collective timed out'
    printf '%s\t%s\n' peer-died 'A peer went away'
    printf '%s\t%s\n' ended-from-outside 'Something outside the job ended it'
    printf '%s\t%s\n' harmless-noise 'Alarming lines that did no harm'
    printf '%s\t%s\n' slow-rank 'The same ranks are late at every step'
    printf '%s\t%s\n' uneven-work 'A different rank is late at each step'
    printf '%s\t%s\n' input-bound 'The job waits for its input'
    printf '%s\t%s\n' blocking-call 'The steps wait for a socket, a file or a child'
    printf '%s\t%s\n' gc-pauses 'Python'"'"'s garbage collector pauses the job'
    printf '%s\t%s\n' cpu-starved 'The job waits for a CPU'
    printf '%s\t%s\n' slow-checkpoint 'Checkpoints take much of the job'"'"'s time'
    printf '%s\t%s\n' gpu-throttled 'A GPU runs slower than it should'
    printf '%s\t%s\n' memory-leak 'The job keeps more memory all the time'
    printf '%s\t%s\n' worker-copies 'Forked workers copy their parent'"'"'s objects'
    printf '%s\t%s\n' fragmentation 'The GPU'"'"'s free memory is in pieces'
    printf '%s\t%s\n' crowded-out 'Others have the memory that the job needs'
    printf '%s\t%s\n' tight-fit 'The job fits, but only just'
    printf '%s\t%s\n' node-missing 'A node of the job is not there'
    printf '%s\t%s\n' duplicate-node-rank 'Two nodes have the same rank'
    printf '%s\t%s\n' unlike-world-size 'The nodes disagree on how many they are'
    printf '%s\t%s\n' unlike-run-id 'The nodes have different run ids'
    printf '%s\t%s\n' wrong-master-port 'The nodes have different master ports'
    printf '%s\t%s\n' wrong-master-address 'The master'"'"'s address does not lead to the master'
    printf '%s\t%s\n' master-unreachable 'The master is not reached at an address beyond the nodes'"'"' subnets'
    printf '%s\t%s\n' no-master 'No node takes itself for the master'
    printf '%s\t%s\n' master-port-taken 'Another program holds the master'"'"'s port'
    printf '%s\t%s\n' master-port-blocked 'The master'"'"'s port cannot be reached'
    printf '%s\t%s\n' peer-ports-blocked 'The ranks'"'"' own ports cannot be reached'
    printf '%s\t%s\n' loopback-host-name 'A node awaits its peers on a loopback address'
    printf '%s\t%s\n' wrong-interface 'A node awaits its peers on the wrong interface'
    printf '%s\t%s\n' large-packets-lost 'Packets of full size are lost'
    printf '%s\t%s\n' nodes-differ 'A node is not like the others'
    printf '%s\t%s\n' all-reduce-failed 'A test all-reduce fails, hangs or gives wrong sums'
    printf '%s\t%s\n' slow-link 'A node or link is much slower than the others'
    printf '%s\t%s\n' orphan-holder 'Workers of a dead rank still hold a GPU'
    printf '%s\t%s\n' leaked-memory 'GPU memory has outlived its owner'
    printf '%s\t%s\n' unaccounted-memory 'GPU memory is in use, and nothing visible accounts for it'
    printf '%s\t%s\n' doubtful-holder 'A GPU holder may be left over'
    printf '%s\t%s\n' unkillable-holder 'A process outlived SIGKILL'
    printf '%s\t%s\n' stray-context 'A rank has a context on a GPU that is not its own'
    printf '%s\t%s\n' ranks-share-gpu 'All ranks of a job are on one GPU'
    printf '%s\t%s\n' driver-unavailable 'The NVIDIA driver is not loaded'
    printf '%s\t%s\n' xid 'The driver logged an Xid that is no reason to drain the node'
    printf '%s\t%s\n' bad-link 'An NVLink, a PCIe link or an RDMA port is down, slow or failing'
    printf '%s\t%s\n' p2p-blocked 'ACS or an IOMMU stands between devices that talk directly'
    printf '%s\t%s\n' shm-pressure '/dev/shm is nearly full, or very small'
    printf '%s\t%s\n' descriptor-pressure 'A process is close to its limit of open files'
    printf '%s\t%s\n' cuda-variable-invalid 'A CUDA variable points at no usable toolkit'
    printf '%s\t%s\n' cuda-pick-broken 'A build tool would look for CUDA in the wrong place'
    printf '%s\t%s\n' cuda-picks-differ 'Build tools would use different CUDA toolkits'
    printf '%s\t%s\n' nvcc-broken 'nvcc is installed but cannot compile'
    printf '%s\t%s\n' cuda-torch-mismatch 'The toolkit is not the CUDA version that torch was built for'
    printf '%s\t%s\n' libcuda-shadowed 'Programs would load a libcuda that is not the driver'"'"'s'
end

function __gpudoctor_demos
    printf '%s\t%s\n' stalled-worker dataloader-wait
    printf '%s\t%s\n' forked-lock dataloader-wait
    printf '%s\t%s\n' mismatch collective-mismatch
    printf '%s\t%s\n' send-cycle collective-mismatch
    printf '%s\t%s\n' lost-link collective-wait
    printf '%s\t%s\n' wrong-world-size rendezvous-wait
    printf '%s\t%s\n' endless-kernel gpu-sync-wait
    printf '%s\t%s\n' stalled-file file-io
    printf '%s\t%s\n' silent-server network-io
    printf '%s\t%s\n' held-lock file-lock
    printf '%s\t%s\n' stale-build-lock file-lock
    printf '%s\t%s\n' lock-order lock-wait
    printf '%s\t%s\n' stuck-compiler compile-wait
    printf '%s\t%s\n' stalled-checkpoint checkpoint-wait
    printf '%s\t%s\n' stuck-child child-wait
    printf '%s\t%s\n' stuck-exit shutdown-wait
    printf '%s\t%s\n' forgotten-breakpoint stdin-wait
    printf '%s\t%s\n' full-pipe stdout-blocked
    printf '%s\t%s\n' silent-helper ipc-wait
    printf '%s\t%s\n' stopped-rank stopped
    printf '%s\t%s\n' endless-loop busy-loop
    printf '%s\t%s\n' endless-poll sleep
    printf '%s\t%s\n' transitive sleep
    printf '%s\t%s\n' healthy 'no hang'
    printf '%s\t%s\n' slow-input 'no hang'
    printf '%s\t%s\n' slow-pipeline 'no hang'
    printf '%s\t%s\n' solo-evaluation 'no hang'
    printf '%s\t%s\n' slow-rank slow-rank
    printf '%s\t%s\n' uneven-work uneven-work
    printf '%s\t%s\n' input-bound input-bound
    printf '%s\t%s\n' blocking-call blocking-call
    printf '%s\t%s\n' gc-pauses gc-pauses
    printf '%s\t%s\n' cpu-starved cpu-starved
    printf '%s\t%s\n' slow-checkpoint slow-checkpoint
    printf '%s\t%s\n' memory-leak memory-leak
end

complete -c gpudoctor -f
complete -c gpudoctor -n 'not contains -- -- (commandline -opc)' -l help -d 'Show the help'
complete -c gpudoctor -n '__gpudoctor_in ""' -l version -d 'Show the version'
complete -c gpudoctor -n '__gpudoctor_in ""; and test -n (commandline -ct)' -F

complete -c gpudoctor -n '__gpudoctor_in ""' -a glance -d 'Look for three seconds, and say how each job is doing and what is wrong'
complete -c gpudoctor -n '__gpudoctor_in glance' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l fan-out -x -d 'Connections to set up at a time'
complete -c gpudoctor -n '__gpudoctor_flags_of glance' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a why-hang -d 'Say whether a job is hung, who is to blame, and why'
complete -c gpudoctor -n '__gpudoctor_in why-hang' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l window -x -d 'How long to look'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l save -r -F -d 'Write the evidence, for `gpudoctor explain`'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l watch -d 'Keep looking until a hang has lasted, then save it'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l hang-after -x -d 'With --watch: how long a hang must last'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l native -d 'Add C and C++ frames'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l faulthandler -d 'Signal for stacks, in a job that called gpudoctor.enable_stack_dumps()'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l ras -d 'Ask NCCL'"'"'s RAS how far each rank has come'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l notify -x -a '(__gpudoctor_job)' -d 'Run this, with the event and report as JSON on its input, when the job stalls, restarts or ends'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l fan-out -x -d 'Connections to set up at a time'
complete -c gpudoctor -n '__gpudoctor_flags_of why-hang' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a why-slow -d 'Say who is costing a running job its time, where, and how much'
complete -c gpudoctor -n '__gpudoctor_in why-slow' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l window -x -d 'How long to look'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l save -r -F -d 'Write the evidence, for `gpudoctor explain`'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l speedscope -r -F -d 'Also write the stack samples of why-slow, for a flame-graph viewer'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l fan-out -x -d 'Connections to set up at a time'
complete -c gpudoctor -n '__gpudoctor_flags_of why-slow' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a why-oom -d 'Say what holds a running job'"'"'s memory, what grows, and when it will run out'
complete -c gpudoctor -n '__gpudoctor_in why-oom' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l window -x -d 'How long to look'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l save -r -F -d 'Write the evidence, for `gpudoctor explain`'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of why-oom' -l fan-out -x -d 'Connections to set up at a time'

complete -c gpudoctor -n '__gpudoctor_in ""' -a stacks -d 'Show a job'"'"'s stacks, merged, the odd ones first'
complete -c gpudoctor -n '__gpudoctor_in stacks' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l all -d 'Show idle workers and helper threads too'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l native -d 'Add C and C++ frames'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l faulthandler -d 'Signal for stacks, in a job that called gpudoctor.enable_stack_dumps()'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of stacks' -l fan-out -x -d 'Connections to set up at a time'

complete -c gpudoctor -n '__gpudoctor_in ""' -a explain -d 'Find the true cause of a dead job in what it left behind'
complete -c gpudoctor -n '__gpudoctor_in explain' -F
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l slurm-job -x -d 'Find this job'"'"'s logs, and read them too'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l speedscope -r -F -d 'Also write the stack samples of why-slow, for a flame-graph viewer'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l scrub -r -F -d 'Write a copy of saved evidence that can go into a public bug report'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l keep-text -d 'With --scrub: keep output and source lines'
complete -c gpudoctor -n '__gpudoctor_flags_of explain' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a run -d 'Supervise a job: diagnose, clean up and restart it'
complete -c gpudoctor -n '__gpudoctor_in run' -a '(__gpudoctor_job)'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l max-restarts -x -d 'Give up after this many restarts'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l hang-after -x -d 'End a job that has been hung, with no sign of work, this long'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l stall-limit -x -d 'Also end a job that has spent this long unclear, hung beside other work, suspended, at a prompt, or in one checkpoint or compile'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l restart-delay -x -d 'Pause before a restart; it doubles each time'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l stop-code -x -d 'Do not restart after this exit status'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l evidence -x -a '(__fish_complete_directories)' -d 'Keep the evidence here'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l guard-forks -d 'Keep forked workers from pinning GPU memory'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l ras -d 'Once the job stands still, ask NCCL'"'"'s RAS how far each rank has come'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l notify -x -a '(__gpudoctor_job)' -d 'Run this, with the event and report as JSON on its input, when the job stalls, restarts or ends'
complete -c gpudoctor -n '__gpudoctor_flags_of run' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a fds -d 'Show who holds the GPUs, and whose memory that is'
complete -c gpudoctor -n '__gpudoctor_in fds' -a '(__gpudoctor_devices)'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l gpu -x -d 'Only this GPU, as nvidia-smi numbers them'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l user -x -a '(__fish_complete_users)' -d 'Only this user'"'"'s processes'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l pids -d 'Print only the holders'"'"' pids, one a line'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of fds' -l fan-out -x -d 'Connections to set up at a time'

complete -c gpudoctor -n '__gpudoctor_in ""' -a reap -d 'End the orphans that pin GPU memory'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l dry-run -d 'Show the plan and signal nothing'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l yes -s y -d 'Do not ask'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l gpu -x -d 'Only this GPU, as nvidia-smi numbers them'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l user -x -a '(__fish_complete_users)' -d 'Only this user'"'"'s processes'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l job -x -d 'Only this Slurm job'"'"'s processes'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l grace -x -d 'Time between SIGTERM and SIGKILL'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of reap' -l fan-out -x -d 'Connections to set up at a time'

complete -c gpudoctor -n '__gpudoctor_in ""' -a contexts -d 'Show which ranks sit on a GPU that is not theirs'
complete -c gpudoctor -n '__gpudoctor_in contexts' -a '(__gpudoctor_pids)'
complete -c gpudoctor -n '__gpudoctor_flags_of contexts' -l json -d 'Print one JSON object instead of text'

complete -c gpudoctor -n '__gpudoctor_in ""' -a fuser -d 'Stand in for fuser on device files, in scripts'
complete -c gpudoctor -n '__gpudoctor_in fuser' -a '(__gpudoctor_devices)'

complete -c gpudoctor -n '__gpudoctor_in ""' -a preflight -d 'Say whether a job would start on these nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l master-addr -x -d 'The job'"'"'s master'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l master-port -x -d 'The master'"'"'s port'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l backend -x -d 'The job'"'"'s backend'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l python -r -F -d 'The job'"'"'s Python on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l env -x -d 'A variable that the job will have'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l no-all-reduce -d 'Do not load torch or use a GPU'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l timeout -x -d 'When an all-reduce counts as hung'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of preflight' -l fan-out -x -d 'Connections to set up at a time'

complete -c gpudoctor -n '__gpudoctor_in ""' -a check -d 'Check everything on this node at once'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l hang-after -x -d 'A stall is a problem once it is known to be this old'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l watch -x -d 'The longest to watch a stall to learn that'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l prometheus -d 'Print metrics in the text format'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l html -r -F -d 'Also write one self-contained page, for a ticket'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l slurm-job -x -d 'Look at this job'"'"'s nodes, through srun or else ssh'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l hosts -x -a '(__fish_print_hostnames)' -d 'Look at these nodes, through ssh: '"'"'n[01-16],m3'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l hostfile -r -F -d 'The same, one host a line'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l k8s -x -d 'Look at the pods of this Kubernetes workload, pod or label selector'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l namespace -x -d 'With --k8s: the namespace'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l context -x -d 'With --k8s: kubectl'"'"'s context'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l container -x -d 'With --k8s: the container'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l debug-container -x -d 'With --k8s: add a container that may ptrace'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l exec -x -a '(__gpudoctor_job)' -d 'Reach each node with this: '"'"'kubectl exec -i {host} --'"'"''
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l remote-command -x -a '(__gpudoctor_job)' -d 'gpudoctor on the nodes'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l send -r -F -d 'Bring the one-file bundle along'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l node-timeout -x -d 'How long a node may keep us waiting'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l fan-out -x -d 'Connections to set up at a time'
complete -c gpudoctor -n '__gpudoctor_flags_of check' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a cuda-root -d 'Find the CUDA toolkit, and check that it fits'
complete -c gpudoctor -n '__gpudoctor_flags_of cuda-root' -l python -r -F -d 'The Python whose torch and wheels count'
complete -c gpudoctor -n '__gpudoctor_flags_of cuda-root' -l print -d 'Print only the toolkit'"'"'s root'
complete -c gpudoctor -n '__gpudoctor_flags_of cuda-root' -l export -d 'Print lines for sh, bash, zsh or fish that select the toolkit'
complete -c gpudoctor -n '__gpudoctor_flags_of cuda-root' -l json -d 'Print one JSON object instead of text'

complete -c gpudoctor -n '__gpudoctor_in ""' -a causes -d 'List the causes, or explain one and its remedies'
complete -c gpudoctor -n '__gpudoctor_in causes' -a '(__gpudoctor_causes)'
complete -c gpudoctor -n '__gpudoctor_flags_of causes' -l json -d 'Print one JSON object instead of text'
complete -c gpudoctor -n '__gpudoctor_flags_of causes' -l causes -r -F -d 'Add your site'"'"'s own causes'

complete -c gpudoctor -n '__gpudoctor_in ""' -a demo -d 'Make a real torch job hang, crawl or leak, diagnose it and clean up'
complete -c gpudoctor -n '__gpudoctor_in demo' -a '(__gpudoctor_demos)'
complete -c gpudoctor -n '__gpudoctor_flags_of demo' -l list -d 'List the scenarios'
complete -c gpudoctor -n '__gpudoctor_flags_of demo' -l json -d 'Print one JSON object instead of text'
