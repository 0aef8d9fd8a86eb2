import pytest

from doorkeep.config.servers import Server
from doorkeep.package_versions import find_unversioned_package


@pytest.mark.parametrize(
    ("command_line", "expected_package"),
    [
        ("npx -y @scope/notes .", "@scope/notes"),
        ("npx -y @scope/notes@latest", "@scope/notes@latest"),
        ("npx notes@^1.2.0", "notes@^1.2.0"),
        ("npx -y @scope/notes@1.2.3 other", None),
        ("uvx --python 3.12 notes", "notes"),
        ("uvx --from=notes==1.2 notes", None),
        ("uvx --from git+https://host.example/notes notes", "git+https://host.example/notes"),
        ("pnpm dlx notes", "notes"),
        ("docker run -i --rm -e TOKEN -v a:b mcp/notes", "mcp/notes"),
        ("docker run -i --rm mcp/notes:1.2", None),
        ("python server.py", None),
    ],
)
def test_unversioned_package_is_detected(command_line, expected_package):
    command, *args = command_line.split()
    assert find_unversioned_package(Server(command=command, args=args)) == expected_package
