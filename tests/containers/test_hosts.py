"""What loopback cannot show: other subnets, several nodes, partitions and addresses that change."""

import requests
from clients import ask, eventually, is_ready, load, metric, states, status
from conftest import FAR, NEAR, run


def all_serve(url, *engines):
    wanted = dict.fromkeys(engines, "serving").items()
    eventually(f"{engines} serve", lambda: states(url).items() >= wanted and is_ready(url))


def test_by_default_only_a_subnet_of_the_proxys_own_may_register(hosts):
    url = hosts.proxy(2)
    engines = hosts.engine(10, "prefill"), hosts.engine(20, "decode")
    hosts.engine(21, "decode", docker=[f"--env=VLLM_HOST_IP={FAR}.21"])
    run("docker", "network", "connect", f"--ip={FAR}.21", hosts(FAR), hosts(21))
    all_serve(url, *engines)
    refusals = eventually("the third is refused", lambda: status(url)["rejected_pings"])
    assert f"{FAR}.21" in refusals[0]["reason"] and "--allow-instance" in refusals[0]["reason"]
    assert set(states(url)) == set(engines)
    ask(url)
    drain = requests.post(f"{url}/workers/{engines[0]}:8000/drain", timeout=5)
    assert drain.status_code == 403, "another host is no local caller"


def test_a_prefill_on_two_nodes_needs_no_table_and_goes_down_with_either(hosts):
    url = hosts.proxy(2)
    layout = ("--data-parallel-size=4", "--data-parallel-size-local=2")
    head = hosts.engine(10, "prefill", *layout)
    other = hosts.engine(11, "prefill", *layout, "--headless", f"--data-parallel-address={head}")
    all_serve(url, head, hosts.engine(20, "decode"))

    def knows_both_nodes():
        ask(url)
        return [head, other] in [worker["hosts"] for worker in status(url)["workers"]]

    eventually("it knows both nodes", knows_both_nodes)
    for _ in range(16):
        ask(url)
    assert metric(url, "retries_total") == 0
    hosts.remove(11)
    eventually("the instance is down", lambda: states(url)[head] == "down", seconds=60)


def test_requests_leave_a_prefill_that_is_cut_off_and_it_serves_again_after(hosts):
    url = hosts.proxy(2)
    cut = hosts.engine(10, "prefill")
    all_serve(url, cut, hosts.engine(11, "prefill"), hosts.engine(20, "decode"))
    with load(url):
        hosts.route("add", 10, 2)
        eventually("it is down", lambda: states(url)[cut] == "down")
        hosts.route("del", 10, 2)
        all_serve(url, cut)
    run("docker", "exec", hosts(2), "moriio-proxy", "drain", f"{NEAR}.11:8000")
    ask(url)


def test_replicas_serve_apart_and_agree_again_and_follow_a_name_that_moves(hosts):
    def replica(number):
        return hosts.proxy(number, "--peer=replicas:36367", docker=["--network-alias=replicas"])

    first, second = replica(2), replica(3)
    engines = hosts.engine(10, "prefill"), hosts.engine(20, "decode"), hosts.engine(21, "decode")
    all_serve(first, *engines)
    all_serve(second, *engines)
    with load(first), load(second):
        hosts.route("add", 3, 2)
        eventually("both notice", lambda: all(metric(x, "silent_peers") for x in (first, second)))
        run("docker", "exec", hosts(2), "moriio-proxy", "drain", f"{engines[2]}:8000")
        assert states(second)[engines[2]] == "serving"
        hosts.route("del", 3, 2)
        eventually("the drain crosses", lambda: states(second)[engines[2]] == "draining")

    hosts.remove(3)
    moved = replica(4)
    eventually("the new one has it too", lambda: states(moved).get(engines[2]) == "draining")
    eventually("the old one is dropped", lambda: metric(first, "silent_peers") == 0)
    ask(moved)


def test_engines_come_back_on_new_addresses_with_and_without_a_name(hosts):
    url = hosts.proxy(2, "--forget-after-secs=5")
    named = ("--network-alias=prefill", "--env=VLLM_HOST_IP=prefill")
    hosts.engine(10, "prefill", docker=named)
    all_serve(url, "prefill", hosts.engine(20, "decode"))
    ask(url)
    hosts.remove(10)
    hosts.remove(20)
    hosts.engine(11, "prefill", docker=named, handshake_port=6401)
    serving = dict.fromkeys(["prefill", hosts.engine(21, "decode")], "serving")
    eventually("only the new ones serve", lambda: states(url) == serving and is_ready(url))
    ask(url)
