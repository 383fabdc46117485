"""Writing a file so that it is whole or as it was."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path of the same name to write. The target is replaced by it at once, if the block ends well."""
    final = target.resolve()
    with tempfile.TemporaryDirectory(prefix=".keysieve-", dir=final.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)
