"""Install the project into the running interpreter's environment with uv, from the indexes that pip is configured to use.

uv downloads and unpacks wheels in parallel, but it reads neither pip.conf nor the PIP_* variables, so they are translated here.
"""

import ast
import os
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]
CONSTRAINTS = ["--constraint", "requirements.lock"]
SECTIONS = ["global", "install", ":env:"]  # In increasing order of precedence.
UV_OPTIONS = {
    "index-url": "--index-url",
    "extra-index-url": "--extra-index-url",
    "find-links": "--find-links",
    "trusted-host": "--allow-insecure-host",
}
UV_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
}


def parse_pip_settings(listing: str) -> dict[str, str]:
    """The effective settings of `pip install`, from the output of `pip config list`."""
    entries = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in SECTIONS
        for key, value in entries.items()
        if key.startswith(f"{section}.")
    }


def translate_settings(settings: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command-line options and the environment variables that give uv pip's `settings`."""
    options = [f"{option}={value}" for name, option in UV_OPTIONS.items() for value in settings.get(name, "").split()]
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    options.append("--index-strategy=unsafe-best-match")  # pip's rule: the best version on any index.
    return options, {variable: settings[name] for name, variable in UV_VARIABLES.items() if settings.get(name)}


def main() -> None:
    subprocess.run([*PIP, "install", "--quiet", *CONSTRAINTS, "uv"], check=True)
    options, variables = translate_settings(parse_pip_settings(subprocess.check_output([*PIP, "config", "list"], text=True)))
    if sys.dont_write_bytecode:  # uv leaves compilation to the first import, whose result would never be cached.
        options.append("--compile-bytecode")
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable, *options]
    subprocess.run([*command, *CONSTRAINTS, "--editable", ".[dev]"], env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()
