"""The command line. A user's mistake is reported in one line. Each command imports only what it runs, to start fast."""

import os
from pathlib import Path
from typing import IO, Any, Literal

import click
from pydantic import Field

from engine_adapter import EngineOptions
from proxy.cli.doctor import doctor
from proxy.cli.flags import Flag, flags_of, refuse_misspelt_variables
from proxy.cli.install import require_engine_extra
from proxy.errors import ApiError
from proxy.settings import Listening, Settings
from proxy.terminal import visible


class Commands(click.Group):
    """The group of commands. It turns the errors that a user can cause into one line each."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            advice = f"Flags go after a command: {', '.join(self.list_commands(ctx))}."
            raise click.UsageError(f"{error.format_message()} {advice}") from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits quietly when the output is closed, as by `head`.
        except (ApiError, OSError) as error:
            raise click.ClickException(visible(" ".join(str(error).split()))) from None
        except click.UsageError as error:
            error.ctx = None  # Without a context, click does not print the usage text.
            raise


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tokensieve")
def main() -> None:
    """Turn an open model's raw tokens into clean reasoning, text and tool calls."""
    refuse_misspelt_variables(main.commands.values())
    # Otherwise transformers would warn that torch is absent, which is normal without the engine extra.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@main.add_command
@flags_of(Settings)
def serve(settings: Settings) -> None:
    """Serve the Chat, Responses and Messages APIs. The model is on the bundled engine, or at --upstream."""
    for backend in settings.backends:
        if not backend.upstream:
            _check_bundled_engine(backend)
    from uvloop import run

    from proxy.server import lifecycle, logs, workers

    logs.configure(settings.log_level)
    if settings.workers > 1:
        run(lifecycle.until_signalled(workers.serving_with_workers(settings)))
    else:
        run(lifecycle.serve(settings))


class EngineSettings(EngineOptions, Listening):
    """The flags of `tokensieve engine`."""

    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")


@main.add_command
@flags_of(EngineSettings)
def engine(settings: EngineSettings) -> None:
    """Run the bundled engine alone, as a server of raw completions."""
    _check_bundled_engine(settings)
    from engine_adapter import serve_engine
    from proxy.server import logs

    logs.configure("info")
    serve_engine(settings, settings.host, settings.port)


main.add_command(doctor)


@main.command()
@click.option("--format", "name", cls=Flag, required=True, metavar="NAME|FILE", help="See `tokensieve formats`.")
@click.option(
    "--tools",
    cls=Flag,
    type=click.File("rb"),
    help="JSON: tools in any dialect's or MCP's shape, or a request body. Without it, every marked call is read.",
)
@click.option("--prompt", cls=Flag, default="", help="The end of the prompt, if it leaves reasoning or a message open.")
@click.option("--finish", cls=Flag, type=click.Choice(["stop", "length"]), default="stop", help="How the output ended.")
@click.argument("file", type=click.File("rb"), default="-")
def parse(name: str, tools: IO[bytes] | None, prompt: str, finish: Literal["stop", "length"], file: IO[bytes]) -> None:
    """Parse a model's raw output, and print the result as JSON. Without FILE, standard input is read."""
    from proxy.cli.parse import parse_file

    click.echo(parse_file(name, tools, prompt, finish, file))


@main.command()
@click.option(
    "--from-template",
    "template",
    cls=Flag,
    type=click.Path(path_type=Path),
    help="Print the format that is detected in this Jinja chat template.",
)
@click.argument("name", required=False)
def formats(template: Path | None, name: str | None) -> None:
    """List the output formats. With a NAME, print that one as TOML, to edit and pass as --format FILE.

    With a file in place of the name, check it.
    """
    from proxy.cli.formats import detected_format_as_toml, format_as_toml, list_formats

    if name and template:
        raise click.UsageError("Give a NAME or --from-template, not both.")
    if name:
        text = format_as_toml(name)
    elif template:
        text = detected_format_as_toml(template)
    else:
        text = list_formats()
    click.echo(text.encode(), nl=False)  # TOML is UTF-8, whatever the locale


@main.command()
@click.option("--format", "name", cls=Flag, metavar="NAME|FILE", help="Use this format, not the recorded one.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def replay(name: str | None, file: Path) -> None:
    """Parse a capture again, and show the raw tokens beside the result."""
    from proxy.cli.replay import show_capture

    show_capture(file, name)


def _check_bundled_engine(options: EngineOptions) -> None:
    """The model is checked first, so that nobody installs torch only to learn that the model cannot be served."""
    if options.model.lower().endswith(".gguf"):
        raise click.UsageError(
            "--model: the bundled engine does not read GGUF. Serve the file with llama.cpp or Ollama, "
            "and give that server's URL as --upstream."
        )
    if "://" in options.model:
        raise click.UsageError("--model: expected an id such as Qwen/Qwen3-0.6B. A server's URL goes after --upstream.")
    if os.path.isfile(options.model):
        raise click.UsageError("--model: this is a file. Give the model's folder, which holds config.json.")
    require_engine_extra()
