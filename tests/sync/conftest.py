import pytest

from aiotbrdma import sync

from support import shm_url
from support.pairs import ANY_PORT


@pytest.fixture(params=["shm", "tcp"])
def ends(request):
    with sync.Endpoint(name="server") as server, sync.Endpoint() as client:
        listener = server.listen(shm_url() if request.param == "shm" else ANY_PORT)
        yield server, client.connect(*listener.urls), listener.accept()
