import sys

from mert_plugin.cli.main import main

sys.exit(main(["launch", *sys.argv[1:]]))
