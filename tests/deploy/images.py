"""buildah builds a Dockerfile as it is written, and bubblewrap runs the result. Neither needs a Docker engine.

Nothing is pulled: a Debian root from setup.sh takes the name of the base image.
"""

import json
import os
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.deploy.manifests import DEPLOY, output, run
from tests.outside import ROOT, program
from tests.serving import Child

DEBIAN = ROOT / ".tools" / "debian.tar"
CERTIFICATES = "/etc/ssl/certs"


class Container(Child):
    """A running container. Its command is process 1 of its own namespace, and gets the signals."""

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError, FileNotFoundError):
                os.kill(next(iter(self.children()), self.pid), number)


class Image:
    """An image that buildah has built."""

    def __init__(self, root, config):
        self.root, self.config = root, config
        self.command = config["Entrypoint"] + config["Cmd"]
        self.variables = dict(pair.split("=", 1) for pair in config["Env"])

    def start(self, command, port=0, variables=(), read_only=(), scratch=(), user=None):
        """Run the image with a read-only root, no capabilities, and our network.

        `read_only` maps paths inside to folders outside. `scratch` lists the paths that get an empty, writable folder.
        """
        uid, gid = (user or self.config["User"]).split(":")
        mounts = [
            "--bind",
            self.root,
            "/",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--perms",
            "1777",
            "--tmpfs",
            "/dev/shm",
        ]
        for path, folder in dict(read_only).items():
            # bubblewrap would make the missing parents, but for root alone.
            Path(self.root + path).mkdir(parents=True, exist_ok=True)
            mounts += ["--ro-bind", folder, path]
        for path in scratch:
            mounts += ["--perms", "1777", "--tmpfs", path]
        sandbox = [program("bwrap"), *mounts, "--remount-ro", "/", "--chdir", self.config.get("WorkingDir", "/")]
        sandbox += ["--unshare-pid", "--as-pid-1", "--die-with-parent"]
        demotion = ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups", "--pdeathsig", "keep"]
        demotion += ["--bounding-set", "-all", "--inh-caps", "-all", "--no-new-privs"]
        return Container([*sandbox, *demotion, *command], port, self.variables | dict(variables))

    def run(self, *command, **options):
        with self.start(command, **options) as process:
            return process.wait(120), process.output()


@contextmanager
def built(name, folder):
    """Skips if this machine cannot build any image. Fails if it cannot build this one."""
    if os.geteuid() != 0:
        pytest.skip("only root can build an image and run it as the image's user")
    if not DEBIAN.exists():
        pytest.skip("there is no Debian root; run tests/deploy/setup.sh on Debian or Ubuntu")
    storage = ["--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "overlay"]

    def buildah(*arguments):
        return output("buildah", *storage, *arguments).strip()

    def require(tool, *arguments):
        if (result := run(tool, *arguments)).returncode:
            pytest.skip(f"{tool} does not work on this machine: {result.stderr.strip()}")

    require("bwrap", "--ro-bind", "/", "/", "--proc", "/proc", "--unshare-pid", "true")
    require("buildah", *storage, "from", "--name", "base", "scratch")
    try:
        buildah("add", "base", DEBIAN, "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin", "base")
        require("buildah", *storage, "run", "--isolation", "chroot", "base", "true")
        (base,) = set(re.findall(r"^FROM (\S+)", (DEPLOY / name).read_text(), re.MULTILINE))
        buildah("commit", "--rm", "base", base)
        # pip trusts what this machine trusts. The mount is not part of the image.
        flags = ["--isolation", "chroot", "--pull-never", "--volume", f"{CERTIFICATES}:{CERTIFICATES}:ro"]
        buildah("build", *flags, "--file", DEPLOY / name, "--tag", "built", ROOT)
        config = json.loads(buildah("inspect", "--type", "image", "built"))["OCIv1"]["config"]
        yield Image(buildah("mount", buildah("from", "--pull-never", "built")), config)
    finally:
        buildah("rm", "--all")
        shutil.rmtree(folder)
