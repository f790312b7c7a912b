"""Reaching nodes, with shell scripts where the network and the collector would be."""

import os
import subprocess
import sys

import pytest

from gpudoctor.collect.cluster.fleet import Fleet
from gpudoctor.model.cluster import ReadGpus, Reply, Request
from gpudoctor.model.gpus import Gpu
from gpudoctor.model.preflight import Talk
from gpudoctor.probes.remote.fan_out import RemoteAccess
from gpudoctor.probes.remote.routes import Exec, Ssh
from gpudoctor.probes.remote.wire import own_version, read_line, reply_lines, unpack
from tests.support.cli import GPUDOCTOR
from tests.support.holders import alive

ANSWER = os.urandom(2000).hex()  # It takes several lines.


@pytest.fixture
def fleet(tmp_path):
    (tmp_path / "reply").write_text("".join(reply_lines("-", Reply(ANSWER))))
    prelude = f"""cd {tmp_path}; host=$0
        say() {{ echo "@gpudoctor/{own_version()} - $*"; }}
        answer() {{ say ready $host; cat >/dev/null; say started; cat reply; }}
    """

    def make(hosts, *scripts, commands=("gpudoctor",), patience=60, width=64):
        routes = [Exec(["sh", "-c", prelude + script, "{host}"]) for script in scripts]
        return Fleet(hosts, RemoteAccess(routes, commands, patience, width))

    return make


def ask(fleet):
    return fleet.ask(ReadGpus(), str, 0)


def test_banners_prefixes_and_carriage_returns_do_no_harm(fleet):
    script = (
        r"printf 'Welcome \377 {\nno newline'; echo motd >&2; answer | sed -u 's/^/n: /; s/$/\r/'; echo bye"
    )
    assert ask(fleet(["n"], script)).by_host == {"n": ANSWER}


def test_a_token_travels_on_the_input_and_leaves_no_trace_in_the_command_line(fleet, tmp_path):
    nodes = fleet(["n"], 'echo "$@" >>words; say ready $host; cat >input; say started; cat reply')
    for token in ("one secret", os.urandom(100_000).hex()):  # The second is more than a pipe takes at once.
        task = Talk(token=token, host="n", seconds=1)
        assert nodes.ask(task, str, 0).by_host == {"n": ANSWER}
        assert unpack((tmp_path / "input").read_bytes(), Request).task == task
        assert unpack((tmp_path / "words").read_bytes().split()[-1], Request).task is None


def test_a_way_in_that_passes_no_input_on_takes_all_but_private_requests(fleet):
    nodes = fleet(["n"], '"$@" </dev/null', commands=[str(GPUDOCTOR)])
    assert list(nodes.ask(ReadGpus(), list[Gpu], 30).by_host) == ["n"]
    assert "pass their input on" in nodes.ask(Talk(token="t", host="n", seconds=1), str, 30).silent["n"].fix


def test_few_connect_at_a_time_and_yet_all_start_together(fleet, tmp_path):
    script = """echo dial >>log; sleep 0.02; echo ready >>log; say ready $host
        cat >/dev/null; echo start >>log; say started; cat reply"""
    hosts = [f"n{number}" for number in range(24)]
    assert list(ask(fleet(hosts, script, width=3)).by_host) == hosts
    log = (tmp_path / "log").read_text().split()
    assert max(log[:end].count("dial") - log[:end].count("ready") for end in range(len(log))) <= 3
    assert log[-24:] == ["start"] * 24


def test_each_bad_node_is_its_own_gap_and_costs_no_other_answer(fleet, tmp_path):
    script = """case $host in
        refused) echo 'connection refused' >&2; exit 255;;
        mute) sleep 1000 & echo $! >pid; wait;;
        stuck) say ready; say started; sleep 1000;;
        bare) exec no-gpudoctor-here;;
        newer) echo '@gpudoctor/12003004 - ready';;
        cut) say ready; say started; head -n 1 reply; say end;;
        quits) say ready;;
        *) answer;;
    esac"""
    expected = {
        "refused": "connection refused", "mute": "no answer within 5 s", "stuck": "had not finished",
        "bare": "--remote-command", "newer": "gpudoctor 12.3.4", "cut": "damaged", "quits": "status 0 and no answer",
    }  # fmt: skip
    answers = ask(fleet([*expected, "good"], script, patience=5))
    assert answers.by_host == {"good": ANSWER}
    for host, words in expected.items():
        assert words in answers.silent[host].why + answers.silent[host].fix
    assert not alive(int((tmp_path / "pid").read_text()))


def test_what_worked_after_a_fall_back_is_tried_first_next_time(fleet, tmp_path):
    nodes = fleet(
        ["n"],
        'echo "first $1" >>log; exit 1',
        'echo "second $1" >>log; [ $1 = gpudoctor ] || exit 127; answer',
        commands=("/shared/gpudoctor", "gpudoctor"),
    )
    assert ask(nodes).by_host == ask(nodes).by_host == {"n": ANSWER}
    tried = ["first /shared/gpudoctor", "second /shared/gpudoctor", "second gpudoctor", "second gpudoctor"]
    assert (tmp_path / "log").read_text().splitlines() == tried


def test_a_helper_that_keeps_the_pipes_open_holds_nothing_up(fleet, tmp_path):
    answers = ask(fleet(["n"], "sleep 1000 & echo $! >pid; echo denied >&2; exit 1", patience=600))
    os.kill(int((tmp_path / "pid").read_text()), 9)
    assert answers.silent["n"].why == "sh: denied"


def test_two_names_of_one_node_are_noticed(fleet):
    answers = ask(fleet(["a", "b", "a-ib"], "host=${host%-ib}; answer"))
    assert list(answers.each_node_once().by_host) == ["a", "b"]


def test_a_nodes_advice_is_made_to_run_on_that_node():
    over_ssh = Fleet(["n1"], RemoteAccess([Ssh(15)], ["/shared/gpudoctor"], 15, 1))
    assert over_ssh.by_hand("n1", "gpudoctor reap 7") == "gpudoctor reap 7 --hosts n1"
    assert over_ssh.by_hand("n1", "gpudoctor contexts") == "ssh n1 '/shared/gpudoctor contexts'"
    assert over_ssh.by_hand("n1", "gpudoctor fds | less") == "ssh n1 'gpudoctor fds | less'"
    in_a_pod = Exec(["kubectl", "exec", "{host}", "--"]).by_hand("p", "dmesg | grep Xid")
    assert in_a_pod == "kubectl exec p -- sh -c 'dmesg | grep Xid'"


def test_a_program_that_is_missing_here_is_not_blamed_on_the_node():
    reach = RemoteAccess([Exec(["no-such-kubectl", "{host}"])], ("gpudoctor",), 60, 64)
    gap = ask(Fleet(["n"], reach)).silent["n"]
    assert "on this machine" in gap.fix


def test_a_node_that_reports_progress_may_overrun_and_a_silent_one_may_not(fleet):
    script = """say ready $host; cat >/dev/null; say started
        for _ in $(seq 25); do sleep 0.2; [ $host = silent ] || say working; done; cat reply"""
    answers = ask(fleet(["working", "silent"], script, patience=3))
    assert (answers.by_host, list(answers.silent)) == ({"working": ANSWER}, ["silent"])


def test_the_collector_reports_the_progress_of_its_helpers():
    program = """
from gpudoctor.act import remote_agent
from gpudoctor.model.cluster import ReadGpus, Request
from gpudoctor.probes.deadline import in_child, note_progress
from gpudoctor.probes.remote.wire import own_version, pack
remote_agent._SECONDS_BETWEEN_REPORTS = 0
remote_agent._perform = lambda *_: in_child(note_progress, 60)
for line in remote_agent.serve(own_version(), pack(Request(ReadGpus(), None, 0))):
    print(line, end="", flush=True)
"""
    lines = subprocess.check_output([sys.executable, "-c", program], stdin=subprocess.DEVNULL).splitlines()
    assert [read_line(line).kind for line in lines] == ["ready", "started", "working", "data", "end"]
