import subprocess
import sys

# The first pass imports the dependencies before the POSIX APIs are removed, so that they skip their Windows branches.
WINDOWS_SIMULATION_SCRIPT = """
import importlib, pkgutil, sys

module_names = [
    module.name
    for package in map(importlib.import_module, ("doorkeep", "doorkeep_servers"))
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + ".", onerror=lambda name: None)
    if not module.name.endswith("__main__")
]

def import_modules():
    for name in module_names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if error.name in POSIX_MODULES:
                print(name, error.name)

POSIX_MODULES = ("fcntl", "termios", "tty", "pty", "pwd", "grp", "resource", "readline")
import_modules()
for name in module_names:
    sys.modules.pop(name, None)
sys.modules.update(dict.fromkeys(POSIX_MODULES))
import os, signal
del os.killpg, os.setsid, os.getuid, os.geteuid, os.O_NOFOLLOW, os.O_NONBLOCK, os.O_NOCTTY
del signal.SIGKILL, signal.SIGHUP
import_modules()
print(len(module_names) > 100)
"""


def test_all_modules_import_without_posix_apis():
    result = subprocess.run([sys.executable, "-c", WINDOWS_SIMULATION_SCRIPT], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("True\n", "")
