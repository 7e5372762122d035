"""usage: python -m experiments.matched_pair [--wordnet=DIR] [flags of `repcap train`]

One matched pair, tied and untied, with three seeds: d = 128, a power of two, against d = 192, the
least width that meets the pi-constraints. The text is the definitions and examples of Princeton's
WordNet, which Debian and Ubuntu ship as the package wordnet-base.
"""

import sys
from pathlib import Path

from absl import flags

from repcap_jax.cli import command, train
from repcap_jax.errors import InputError


def glosses(folder: Path) -> str:
    """A line for each sense. In WordNet's files the gloss follows a bar."""
    files = [folder / f"data.{part}" for part in ("noun", "verb", "adj", "adv")]
    if not all(file.is_file() for file in files):
        raise InputError(f"{folder} holds no WordNet. Install wordnet-base, or give --wordnet=DIR.")
    lines = (line for file in files for line in file.read_text("latin-1").splitlines())
    return "\n".join(line.partition(" | ")[2].strip() for line in lines if " | " in line)


def define_flags() -> flags.FlagValues:
    options = train.define_flags(widths="128,192")
    flags.DEFINE_string("wordnet", "/usr/share/wordnet", "The folder with data.noun.", options)
    options.set_default("out", "runs/matched_pair")
    return options


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    command.no_arguments(arguments)
    return train.train_and_report(glosses(Path(options.wordnet)), options)


if __name__ == "__main__":
    sys.exit(command.execute(__doc__, define_flags(), run, sys.argv[1:]))
