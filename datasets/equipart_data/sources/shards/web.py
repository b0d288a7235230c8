"""fsspec's client for web servers, made to work with signed URLs. It is given URLs without their secrets."""

import string
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from equipart_data.sources.locations import with_credentials


class WebFileSystem(HTTPFileSystem):
    def encode_url(self, url: str) -> URL:
        """A signature is of the URL's bytes, so only what cannot be sent is quoted, as in a browser."""
        url = with_credentials(url)
        return URL(quote(url, safe=string.punctuation.replace('"', "")), encoded=True) if "?" in url else URL(url)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """Asks for one byte. A signature is often for GET alone, and after HEAD fsspec would ask for the whole file."""
        headers = self.kwargs.get("headers", {}) | {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **self.kwargs | {"headers": headers}) as response:
            size = response.content_length
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                size = 0
            elif response.status == HTTPStatus.PARTIAL_CONTENT:
                total = response.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(total) if total.isdecimal() else None
                await response.read()  # The connection can then be used again.
            else:
                response.raise_for_status()
            versions = {key: response.headers.get(key) for key in ("ETag", "Last-Modified")}
        return {"name": url, "type": "file", "size": size, **versions}
