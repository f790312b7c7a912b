"""The bundle's entry point."""

import os

from gpudoctor.cli.main import main
from gpudoctor.probes.bundle import remove_packers_variables
from gpudoctor.probes.deadline import die_with_parent

die_with_parent()  # The loader cannot pass SIGKILL on.
remove_packers_variables(os.environ)
main()
