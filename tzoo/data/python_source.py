"""Python's standard library as a text corpus."""

import sys
import sysconfig
from pathlib import Path

from tzoo.core.errors import TzooError
from tzoo.core.outputs import content_hash
from tzoo.data.corpus import Stream
from tzoo.data.files import expand
from tzoo.data.text import TextSource, stream_of

# Tests, which many installations lack, and generated tables.
_LEFT_OUT = {"test", "tests", "idle_test", "encodings", "pydoc_data"}


class PythonSource(TextSource):
    """The source of the standard library: about 10 MB of code, which varies with the release."""

    def streams(self) -> dict[str, Stream]:
        root, files = Path(sysconfig.get_path("stdlib")), []
        for name in sys.stdlib_module_names:
            files += [*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py")]
        names = [file.relative_to(root) for file in files]
        names = [name for name in names if _LEFT_OUT.isdisjoint(name.parts)]
        if not names:
            raise TzooError(f"python_source: {root} holds no source files. Use data of type text.")
        # Shuffled, so that a held-out tail is not one package.
        names.sort(key=lambda name: content_hash(name.as_posix().encode()))
        held_out = {split: stream_of(expand(at)) for split, at in self.files().items()}
        return {"train": stream_of([root / name for name in names]), **held_out}
