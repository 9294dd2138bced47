"""What torchrun starts: `fairseq-hydra-train`, with a report to the launcher at its start and its end."""

import gc
import os
import sys
import warnings

from mert_plugin.core import processes
from mert_plugin.core.errors import EXIT_FAILED, UserError
from mert_plugin.core.processes import die_with_parent


def main() -> None:
    processes.catch_stop_signals()  # before the slow imports
    if (folder := processes.status_dir()) is not None:
        die_with_parent()
        parent = folder / processes.PARENT_FILE
        if not parent.exists() or parent.read_text() != str(os.getppid()):  # it died before that took effect
            sys.exit(EXIT_FAILED)
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # torchrun's stderr goes to a file
    processes.report(processes.RUNNING)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors arrive here
    warnings.filterwarnings("ignore", r"(?s).*hydra\.cc/docs/\S*upgrades/")  # a newer Hydra's advice to fairseq
    with processes.reported_exit():
        gc.disable()  # collections would take a fifth of the imports' time
        from fairseq_cli.hydra_train import cli_main
        from hydra.errors import HydraException

        gc.freeze()
        gc.enable()
        try:
            cli_main()
        except HydraException as error:
            causes = (str(part).splitlines() for part in (error, error.__cause__) if part is not None)
            raise UserError(" ".join(line for lines in causes for line in lines[:2] if line[:1] != "\t")) from None
    processes.report(processes.FINISHED)


if __name__ == "__main__":
    main()
