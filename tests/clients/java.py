"""The Java programs of this folder."""

import os
import subprocess
from pathlib import Path

# DataSketches needs Java 25, which `scripts/install` puts there.
JDK = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rekap/jdk-25/bin"


def run(name: str, folder: Path, *arguments: str, stdin: str = "") -> list[str]:
    """Compiles it into the `folder`, and gives the lines that it prints."""
    here, listing = Path(__file__).parent, folder / "classpath"
    maven = ["mvn", "--quiet", "--batch-mode", "dependency:build-classpath", f"-Dmdep.outputFile={listing}"]
    subprocess.run(maven, cwd=here, check=True)
    classpath = ["-cp", f"{listing.read_text()}:{folder}"]
    compiler = [str(JDK / "javac"), "-Xlint:all", "-Werror", "-encoding", "UTF-8", *classpath, "-d", str(folder)]
    subprocess.run([*compiler, here / f"{name}.java"], check=True)
    done = subprocess.run([JDK / "java", *classpath, name, *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()
