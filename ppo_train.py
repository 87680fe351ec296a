"""The entry for `accelerate launch`; the same as `text-env train`."""

import sys

from text_env.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
