"""Each release's requests still get all that its replies had."""

from support import surface


def test_routes_fields_and_metrics(server):
    new = surface.routes(server)
    for release in surface.RELEASES:
        for request, paths in surface.released(release)["routes"].items():
            assert set(paths) - set(new[request]) == set(), request
