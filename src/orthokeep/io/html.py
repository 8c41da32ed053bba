"""What the HTML reports share. A page is one file, with each picture as a data URL."""

import base64
from io import BytesIO
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from orthokeep.io.files import write_text


def templates(package: str) -> Environment:
    """The templates in that package's folder. They can include this folder's style sheet."""
    loader = ChoiceLoader([PackageLoader(one, ".") for one in (package, __package__)])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined)


def write_page(path: Path, package: str, template: str, **values: object) -> None:
    write_text(path, templates(package).get_template(template).render(values))


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def photo(image: Image.Image) -> str:
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=82)
    return data_url("image/jpeg", jpeg.getvalue())
