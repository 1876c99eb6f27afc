"""Makes docs/diff.png from the starter packages. Run it as `python -m docs.screenshot`."""

import sys
import tempfile
from pathlib import Path

from tests.support.browser import chromium, chromium_path
from tests.support.servers import Server

WIDTH = 1200


def main() -> None:
    if chromium_path() is None:
        sys.exit("This needs `chromium` on PATH.")
    picture = Path(__file__).with_name("diff.png")
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        page.goto(f"{server.url}/packages/starter-cpu/diff?from=v0.01&to=v0.02")
        # The picture ends below the last entry whose cost changed.
        row = page.locator("tbody tr", has_text="× faster").last.bounding_box()
        area = {"x": 0, "y": 0, "width": WIDTH, "height": row["y"] + row["height"]}
        page.screenshot(path=picture, full_page=True, clip=area)
    print(picture)


if __name__ == "__main__":
    main()
