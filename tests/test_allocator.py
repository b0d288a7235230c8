import gc
import platform
import subprocess
import sys

import pytest

from equipart import cli
from equipart.errors import InputError
from fresh_ranks import results, run_fresh

# Prints how many pages the kernel had to supply for a large buffer, after one like it was freed.
SECOND_BUFFER = """
import contextlib, resource, sys
from equipart import cli
if sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        cli.main()
faults = []
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**28
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(faults[1] / faults[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_command_keeps_freed_memory_and_an_import_does_not():
    def share_of_new_pages(*arguments):
        return float(subprocess.check_output([sys.executable, "-c", SECOND_BUFFER, *arguments]).split()[-1])

    assert share_of_new_pages("--help") < 0.1
    assert share_of_new_pages() > 0.5


@pytest.mark.slow
def test_a_command_hides_its_imports_from_the_collector_and_still_collects(tmp_path):
    def command():
        gc.unfreeze()
        with pytest.raises(InputError):
            cli.app(["export", str(tmp_path)])
        return gc.get_freeze_count(), gc.isenabled()

    ((frozen, is_enabled),) = results(run_fresh(command, 1, variables=lambda rank: {}))
    assert frozen > 100_000 and is_enabled
