"""Any executable as a simulator."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orthocal.errors import InputError, suggest_name
from orthocal.execution import output_limits
from orthocal.execution.base import (
    ExternalSimulator,
    Outcome,
    OutputParseError,
    Request,
    build_outcome,
    validate_timeout,
)
from orthocal.execution.file_tracking import FileAccessLog, FileDigestCache
from orthocal.execution.journal.file import compute_digest
from orthocal.execution.operating_system import describe_exit
from orthocal.execution.output_limits import SizeLimit
from orthocal.execution.processes import (
    CancellationToken,
    Process,
    read_log_tail,
    remove_control_characters,
)
from orthocal.simulators import dakota as dakota_interface
from orthocal.simulators import run_directory
from orthocal.simulators.code_files import find_code_dependencies, is_code_file, list_files
from orthocal.simulators.command_line import find_executable, parse_argv
from orthocal.simulators.output_parser import read_output
from orthocal.simulators.placeholders import fill_argument, fill_placeholders, list_placeholders
from orthocal.simulators.run_directory import (
    INPUTS_FILE,
    JSON_FILE,
    STDERR_FILE,
    STDOUT_FILE,
    PathLike,
    is_inside_directory,
    validate_run_path,
)
from orthocal.utilities.arrays import FloatArray


class ProgramExit(NamedTuple):
    """How a program ended. `cause` describes a nonzero `status`."""

    status: int
    cause: str | None
    timed_out_after: float | None
    stderr: str


class Command(ExternalSimulator):
    """A program that is run once for each θ, or with `per_input` for each row of inputs too.

    Each run has a new, empty directory, and no shell. `{name}` in `argv` or a template stands for the value
    of a parameter or input; a program given no parameter that way reads JSON on its standard input.

    Args:
        argv: The program and its arguments, as a list, or as one string with shell-like quoting.
        template: Input file to fill in, written under its name without any `.template`; or several; or a
            mapping from the name to write to the template's path.
        output: The file that the program writes its results to. By default, standard output is read.
        files: Files and directories to copy into each run's directory. They may contain wildcards.
        timeout: Seconds after which a run is stopped and counts as failed.
        per_input: Run once for each (x, θ).
        stdin: A file in the run's directory, usually the filled template, to be the standard input.
        dakota: Treat the program as a Dakota analysis driver.
        keep: A directory in which the run directories are created and retained.
        base: The directory that relative paths start from. By default, the current one.
        version: A label that you change whenever the program's results change. Without it, resuming repeats
            one journalled run to verify them.
    """

    def __init__(
        self,
        argv: PathLike | Sequence[PathLike | float],
        template: PathLike | Sequence[PathLike] | Mapping[str, PathLike] | None = None,
        output: PathLike | None = None,
        files: PathLike | Sequence[PathLike] = (),
        timeout: float | None = None,
        per_input: bool = False,
        *,
        stdin: PathLike | None = None,
        dakota: bool = False,
        keep: PathLike | None = None,
        base: PathLike | None = None,
        version: str | None = None,
    ) -> None:
        self.version = version
        self.base = Path(base or ".").absolute()
        self.argv = parse_argv(argv)
        self.timeout = validate_timeout(timeout)
        self.per_input = bool(per_input)
        self.dakota = bool(dakota)
        self.keep = None if keep is None else self.base / keep
        output = output or (dakota_interface.RESULTS_FILE if dakota else None)
        self.output = None if output is None else validate_run_path("output", output)
        self.stdin = None if stdin is None else validate_run_path("stdin", stdin)
        self._file_patterns = run_directory.make_list(files)
        self.templates = run_directory.resolve_templates(template, self.base)
        self._resolve_paths()
        self._digests = FileDigestCache()
        self._initial_digests: dict[Path, str | None] = {}
        self._template_texts = self._read_templates()

    def __repr__(self) -> str:
        return f"Command({self.argv!r})"

    def describe_simulator(self) -> str:
        return f"the program {shlex.join(self.argv)}"

    def _resolve_paths(self) -> None:
        self.files = run_directory.resolve_files(self._file_patterns, self.base, flatten=self.dakota)
        self._resolved_argv = [self._resolve_program(), *map(self._resolve_argument, self.argv[1:])]

    def _read_templates(self) -> dict[str, str]:
        # Bytes that are not UTF-8, and line endings, pass through unchanged.
        try:
            return {
                name: path.read_bytes().decode(errors="surrogateescape")
                for name, path in self.templates.items()
            }
        except OSError as error:
            raise InputError(f"template: {error.filename} cannot be read ({error.strerror}).") from None

    def _resolve_program(self) -> str:
        name = self.argv[0]
        # Dakota searches the run directory first, unless the driver is a path that exists in `base`.
        is_path_in_base = os.path.dirname(name) and os.path.isfile(self.base / name)
        copied = self.files if self.dakota and not is_path_in_base else {}
        if os.path.normpath(name) in self.templates or os.path.normpath(name) in copied:
            return os.path.join(os.curdir, name)
        return find_executable(name, self.base, prefer_base=self.dakota)

    def _is_user_file(self, argument: str) -> bool:
        """Return whether `argument` names an existing file in `base` that the run does not generate."""
        generated_names = {self.output, *self.templates}
        return os.path.normpath(argument) not in generated_names and os.path.isfile(self.base / argument)

    def _resolve_argument(self, argument: str) -> str:
        """Return an absolute path for a script, so that it finds the files in its source directory."""
        if self._is_user_file(argument) and (
            is_code_file(self.base / argument) or not is_inside_directory(argument)
        ):
            return str(self.base / argument)
        return argument

    def _list_data_files(self) -> list[str]:
        """Other files named in arguments, as in `mesh.dat` or `--mesh=mesh.dat`, to be read or written."""
        arguments = [
            part for argument in self._resolved_argv[1:] for part in (argument, argument.partition("=")[2])
        ]
        return [
            argument
            for argument in arguments
            if self._is_user_file(argument) and not is_code_file(self.base / argument)
        ]

    def _list_named_files(self) -> list[Path]:
        arguments = [
            part for argument in self._resolved_argv for part in (argument, argument.partition("=")[2])
        ]
        code = [
            self.base / argument
            for argument in arguments
            if self._is_user_file(argument) and is_code_file(self.base / argument)
        ]
        program = [Path(self._resolved_argv[0])] if os.path.isabs(self._resolved_argv[0]) else []
        copied = [file for path in self.files.values() for file in list_files(path)]
        return list(dict.fromkeys([*program, *code, *self.templates.values(), *copied]))

    def fingerprint(self) -> str:
        self._resolve_paths()  # A pattern in `files` may match other files by now.
        self._template_texts = self._read_templates()
        named_files = self._list_named_files()
        self._initial_digests = {path: self._digests(path) for path in find_code_dependencies(named_files)}
        settings = [
            self.argv,
            self.output,
            self.stdin,
            self.per_input,
            self.dakota,
            [*self.templates, *self.files],
        ]
        return compute_digest([settings, [(path.name, self._digests(path)) for path in named_files]])

    def find_edited_file(self) -> str | None:
        return next(
            (str(path) for path, digest in self._initial_digests.items() if self._digests(path) != digest),
            None,
        )

    def _find_placeholders(self, known: Sequence[str]) -> set[str]:
        return {
            name
            for text in (*self.argv[1:], *self._template_texts.values())
            for name in list_placeholders(text, known)
        }

    def _receives_json(self, parameters: Sequence[str], inputs: Sequence[str]) -> bool:
        used = self._find_placeholders([*parameters, *inputs])
        if "json" in used - {*parameters, *inputs}:
            return True
        return not (self.dakota or self.stdin or self.templates or used & set(parameters))

    def takes_inputs(self, parameters: Sequence[str], inputs: Sequence[str]) -> bool:
        used = self._find_placeholders([*parameters, *inputs]) - set(parameters)
        return self.per_input or self._receives_json(parameters, inputs) or bool(used & {"inputs", *inputs})

    def validate_request(self, request: Request) -> None:
        parameters, inputs = list(request.theta), list(request.inputs)
        values = self._get_placeholder_values(request)
        for text in (*self.argv[1:], *self._template_texts.values()):
            fill_placeholders(text, values)
        generated_names = [*self.templates, *self.files, JSON_FILE, INPUTS_FILE]
        if self.stdin and self.stdin not in generated_names and not os.path.isfile(self.base / self.stdin):
            raise InputError(
                f"stdin: a run has no file {self.stdin!r}. {suggest_name(self.stdin, generated_names)}"
            )
        if self.dakota or self._receives_json(parameters, inputs) or self.stdin == JSON_FILE:
            return
        used = self._find_placeholders([*parameters, *inputs])
        has_inputs = self.takes_inputs(parameters, inputs) and "inputs" not in used
        for name in parameters + (inputs if has_inputs else []):
            if name not in used:
                raise InputError(
                    f"The program is never told {name!r}. Put {{{name}}} in argv or the template."
                )

    def evaluate(self, request: Request, cancellation_token: CancellationToken) -> Outcome:
        access_log = FileAccessLog()
        for argument in [*self._list_data_files(), *filter(None, [self.stdin])]:
            if self._is_user_file(argument):
                access_log.record_open(self.base / argument)
        with run_directory.create_run_directory(request, self.keep) as directory:
            self._write_files(directory, request)
            status, cause, timed_out_after, stderr = self._run_program(directory, request, cancellation_token)
            run_directory.check_free_space(directory.parent)
            outputs = None
            try:
                outputs = self._read_results(directory, request, is_complete=not status)
            except OutputParseError as error:
                cause = cause or remove_control_characters(
                    f"{self.output or 'its output'} cannot be used: {error}"
                )
            if outputs and self.dakota and dakota_interface.is_normal_exit(status):
                cause = None
            if cause and self.keep:
                cause += f" (in {directory})"
            return build_outcome(
                request,
                outputs,
                cause,
                stderr=stderr,
                timed_out_after=timed_out_after,
                files=access_log.list_input_files(),
            )

    def _get_placeholder_values(self, request: Request) -> dict[str, Any]:
        tokens = dakota_interface.get_tokens(str(self.output)) if self.dakota else {}
        return {
            "json": JSON_FILE,
            "inputs": INPUTS_FILE,
            "rows": request.row_count,
            **request.get_values(),
            **tokens,
        }

    def _write_files(self, directory: Path, request: Request) -> None:
        names = filter(is_inside_directory, [*self._list_data_files(), *filter(None, [self.stdin])])
        copies = {name: self.base / name for name in names if self._is_user_file(name)}
        run_directory.copy_files(directory, copies | self.files)
        if self.output:
            # A copied directory may contain the results of a manual run, which must not be read as this run's.
            (directory / self.output).parent.mkdir(parents=True, exist_ok=True)
            (directory / self.output).unlink(missing_ok=True)
        values = self._get_placeholder_values(request)
        for name, text in self._template_texts.items():
            run_directory.write_filled_template(
                directory / name, fill_placeholders(text, values), self.templates[name]
            )
        run_directory.write_request_files(directory, request, self.per_input)
        if self.dakota:
            evaluation_id = dakota_interface.get_evaluation_id(request)
            text = dakota_interface.format_parameters(request, self.per_input, evaluation_id)
            (directory / dakota_interface.PARAMETERS_FILE).write_text(text, encoding="utf-8")

    def _build_argv(self, request: Request) -> list[str]:
        values = self._get_placeholder_values(request)
        argv = [self._resolved_argv[0]]
        for given, resolved in zip(self.argv[1:], self._resolved_argv[1:], strict=True):
            argv += fill_argument(given, values) if given == resolved else [resolved]
        if self.dakota:
            argv += dakota_interface.get_file_arguments(self.argv[1:], str(self.output))
        return argv

    def _run_program(
        self, directory: Path, request: Request, cancellation_token: CancellationToken
    ) -> ProgramExit:
        receives_json = self._receives_json(list(request.theta), list(request.inputs))
        environment = None
        if self.dakota:
            environment = dakota_interface.build_environment(directory, self.base, str(self.output))
        limits = [
            self._get_result_limit(directory),
            SizeLimit("standard output", directory / STDOUT_FILE, output_limits.MAX_LOG_BYTES),
            SizeLimit("standard error", directory / STDERR_FILE, output_limits.MAX_LOG_BYTES),
        ]
        with open(directory / STDOUT_FILE, "w+b") as stdout, open(directory / STDERR_FILE, "w+b") as stderr:
            process = Process(
                self._build_argv(request),
                stdin=self.stdin or (JSON_FILE if receives_json else os.devnull),
                stdout=stdout,
                stderr=stderr,
                directory=directory,
                is_temporary=not self.keep,
                environment=environment,
            )
            with (
                cancellation_token.register_run(process.stop, self.timeout) as expired,
                output_limits.enforce_size_limits(limits, process.stop),
            ):
                status = process.wait()
            if status and expired.is_set():
                return ProgramExit(
                    status, f"timed out after {self.timeout:g} s", self.timeout, read_log_tail(stderr)
                )
            cause = (
                (output_limits.describe_exceeded_limit(limits) or describe_exit(status)) if status else None
            )
            return ProgramExit(status, cause, None, read_log_tail(stderr))

    def _get_result_limit(self, directory: Path) -> SizeLimit:
        path = directory / (self.output or STDOUT_FILE)
        return SizeLimit(self.output or "standard output", path, output_limits.MAX_RESULT_BYTES)

    def _read_results(self, directory: Path, request: Request, *, is_complete: bool) -> dict[str, FloatArray]:
        path = directory / (self.output or STDOUT_FILE)
        if not path.is_file():
            raise OutputParseError("it was not written")
        if message := output_limits.describe_exceeded_limit([self._get_result_limit(directory)]):
            raise OutputParseError(f"it {message}")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if self.dakota:
            return dakota_interface.read_results(text, request)
        receives_inputs = self.takes_inputs(list(request.theta), list(request.inputs))
        return read_output(text, request, receives_inputs=receives_inputs, is_complete=is_complete)
