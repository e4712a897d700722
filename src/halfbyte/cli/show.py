"""`halfbyte show`."""

import click

from halfbyte.cli import flags
from halfbyte.cli.terminal import print_table, printable
from halfbyte.sizes import format_parameters, format_size


@flags.command
@flags.model()
@flags.HF_FILE.option()
@click.option("--modelfile", "only", flag_value="modelfile", help="Only a Modelfile that names its files.")
@click.option("--parameters", "only", flag_value="parameters", help="Only the default sampling settings.")
@click.option("--template", "only", flag_value="template", help="Only the chat template in its files.")
@click.option("--system", "only", flag_value="system", help="Only its system prompt. None is stored.")
@click.option("--license", "only", flag_value="license", help="Only the licence that its files name.")
@click.option("-v", "--verbose", is_flag=True, help="Also all metadata and tensors.")
def command(model: str, hf_file: str | None, only: str | None, verbose: bool) -> None:
    """Describe MODEL, reading only its headers."""
    from halfbyte.engine.job import Sampling
    from halfbyte.formats.checkpoint import open_checkpoint
    from halfbyte.formats.families import capabilities
    from halfbyte.formats.find import find_model
    from halfbyte.model.reading import read_weights

    checkpoint = open_checkpoint(find_model(model, hf_file=hf_file, download=False))
    config, metadata = read_weights(checkpoint).config, checkpoint.metadata
    defaults = {name: f"{getattr(Sampling, name):g}" for name in ("temperature", "top_p")}
    licence = str(metadata.get("general.license", ""))
    if only:
        texts = {
            "modelfile": "\n".join(
                [f"FROM {checkpoint.path}", *(f"PARAMETER {k} {v}" for k, v in defaults.items())]
            ),
            "parameters": "\n".join(f"{name:<14} {value}" for name, value in defaults.items()),
            "template": checkpoint.vocabulary().chat_template or "",
            "license": licence,
        }
        click.echo(printable(texts.get(only, "")))
        return

    sections = {
        "Model": [
            ["architecture", config.family],
            ["parameters", format_parameters(checkpoint.parameters)],
            ["context length", str(config.context_length)],
            ["embedding length", str(config.width)],
            ["quantization", checkpoint.quantization],
            ["layers", str(config.layers)],
            ["experts", f"{config.experts}, {config.experts_used} for each token"],
            ["size", format_size(checkpoint.nbytes)],
            ["path", str(checkpoint.path)],
        ],
        "Capabilities": [[name] for name in capabilities(config.family)],
        "Parameters": [[name, value] for name, value in defaults.items()],
        "License": [[licence]] * bool(licence),
    }
    if verbose:
        sections["Metadata"] = [[key, f"{value!s:.100}"] for key, value in sorted(metadata.items())]
        tensors = checkpoint.tensors.values()
        sections["Tensors"] = [[tensor.name, tensor.type.name, str(list(tensor.shape))] for tensor in tensors]
    for title, rows in sections.items():
        if rows:
            click.echo(f"  {title}")
            print_table(rows, indent="    ")
            click.echo()
