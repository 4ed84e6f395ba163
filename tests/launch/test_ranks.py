import socket
from contextlib import ExitStack

from onward.launch.ranks import reserved_port


def test_jobs_that_start_together_never_share_a_port_and_can_listen_on_theirs():
    # Among this many, ports that were only found free and let go would repeat about twenty times.
    with ExitStack() as held:
        ports = [held.enter_context(reserved_port()) for _ in range(500)]
        assert len(set(ports)) == len(ports)
        with socket.create_server(("127.0.0.1", ports[0])) as listener:
            assert listener.getsockname()[1] == ports[0]
