"""A file that stands in for matrix.yaml, with its settings and one cell that it doesn't list.

``bisect`` writes one for each build. Since --matrix takes it, a batch job and ``explain`` find that cell too.
"""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from goldmatrix.core import yamlfile
from goldmatrix.core.cell import DEFAULT_SOURCE
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import read_text
from goldmatrix.core.yamlfile import Document
from goldmatrix.matrix.schema import Block, MatrixFile, Source

VARIANT_FILE = "variant.json"


class Variant(BaseModel, defer_build=True):
    base: Path | None  # the matrix.yaml, if the project has one
    root: Path
    axes: dict[str, str]
    runner: str = ""  # the one that takes the cell, whatever its filters say
    commit: str = ""  # in place of the ref of the cell's source

    @classmethod
    def load(cls, path: Path) -> "Variant":
        try:
            return cls.model_validate_json(read_text(path, 1 << 20))
        except ValidationError:
            raise UsageError(f"{path} is damaged. Start a new bisect.") from None

    def document(self) -> Document[MatrixFile]:
        block = Block.model_validate(self.axes)
        bare = Document(self.root / VARIANT_FILE, MatrixFile(matrix=(block,)), {})
        base = yamlfile.load(self.base, MatrixFile) if self.base else bare
        settings, sources = base.model, dict(base.model.sources)
        if self.commit:
            name = self.axes.get("source", DEFAULT_SOURCE)
            sources[name] = sources.get(name, Source()).model_copy(update={"ref": self.commit})
        # A runner's own torch would be tested in place of each build.
        unbound = {"torch": (), "build": (), "install": (), "python": "", "module": ()}
        changed = {
            "matrix": (block,),
            "exclude": (),
            "sources": sources,
            "runners": {
                n: r.model_copy(update=unbound) for n, r in settings.runners.items() if n == self.runner
            },
            # To skip a release for want of its smaller wheel would widen the answer.
            "images": settings.images.model_copy(update={"cpu_from_pypi": True}),
        }
        return Document(base.path, settings.model_copy(update=changed), base.lines)
