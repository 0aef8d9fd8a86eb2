import pytest

from support.faulty_peer import Peer


@pytest.fixture
def create_peer(project):
    """Return a factory that adds a `FaultyServer` to the configuration as the trusted server `name`."""
    peers = []
    entries = {}

    def create_peer(connection_mode, name="peer", *, entry=None, limits=None, **server_config):
        peer = Peer(project.directory / name, connection_mode, **server_config)
        peers.append(peer)
        entries[name] = peer.build_entry(**entry or {})
        project.configure(entries, limits=limits or {})
        return peer

    yield create_peer
    for peer in peers:
        peer.stop_listening()
