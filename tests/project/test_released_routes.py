"""The HTTP requests that the latest release documents still get all that its replies had."""

from support import surface


def test_routes_fields_and_metrics(server):
    new = surface.routes(server)
    for request, paths in surface.released("routes").items():
        assert set(paths) - set(new[request]) == set(), request
