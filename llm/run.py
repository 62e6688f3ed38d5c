"""Generates text on this computer's HTP emulator, after exporting the model if need be.

Every flag not named here goes to qnn_llama_runner: see its --help.
"""

import subprocess
import tempfile
from pathlib import Path

from llm import cli, console
from llm.export import export
from llm.files import cache_folder
from llm.native import runner_path
from llm.pipeline import cache
from llm.qnn.socs import DEFAULT_SOC
from llm.quant.scheme import SCHEMES


def main() -> int:
    parser = cli.parser("run", __doc__, 'smollm2-135m --prompt "What is a comet?" --max-tokens 8')
    add = parser.add_argument
    add("model", help="a .pte, or whatever llm.export takes; it comes first")
    add("--scheme", choices=SCHEMES, help="for the export")
    add("--checkpoint", metavar="PATH", help="for the export")
    add("--context", type=cli.positive, metavar="N", help="for the export")
    add("--no-check", dest="check", action="store_false", help="for the export")
    args, flags = parser.parse_known_args()
    runner, options = runner_path(), vars(args)
    model = options.pop("model")
    if model.endswith(".pte"):
        if options != {name: parser.get_default(name) for name in options}:
            parser.error(f"{model} is already exported, so it takes no flag for the export")
        return subprocess.call([runner, "--model", model, *flags])
    # The work of an export is cached, so a second run only writes the file again.
    with cache.in_use(), tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        path = export(model, Path(folder, "model.pte"), soc=DEFAULT_SOC, emulator=True, **options)
        console.say("The emulator is slow: it takes seconds for each token of a real model.")
        return subprocess.call([runner, "--model", path, *flags])


if __name__ == "__main__":
    cli.run(main)
