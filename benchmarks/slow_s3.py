"""An S3 server on loopback that adds 30 ms of latency to each request: python -m benchmarks.slow_s3 PORT

It keeps objects in memory and does no other work, so that it leaves the CPU to the workers being timed. It implements
only the requests that s3fs makes for bigtx. GET /counts returns the number of requests so far, by method.
"""

import asyncio
import re
import sys
from collections import Counter
from urllib.parse import unquote
from xml.sax.saxutils import escape, unescape

from aiohttp import web

LATENCY_SECONDS = 0.03
LAST_MODIFIED = "2026-01-01T00:00:00.000Z"
objects: dict[str, bytes] = {}
request_counts: Counter[str] = Counter()


def build_xml_response(tag, content="", status=200):
    return web.Response(text=f"<{tag}>{content}</{tag}>", content_type="application/xml", status=status)


def parse_key(path):
    """Return the part of `path` after the bucket."""
    return path.lstrip("/").partition("/")[2]


def list_objects(query):
    prefix = query.get("prefix", "")
    entries = []
    common_prefixes = set()
    for key in sorted(key for key in objects if key.startswith(prefix)):
        name, delimiter, _ = key.removeprefix(prefix).partition(query.get("delimiter") or "\0")
        if delimiter:
            common_prefixes.add(f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>")
        else:
            entries.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size><ETag>{id(objects[key])}</ETag>"
                f"<LastModified>{LAST_MODIFIED}</LastModified></Contents>"
            )
    entries.extend(common_prefixes)
    return build_xml_response("ListBucketResult", f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}")


def put_object(key, body, headers):
    if headers.get("If-None-Match") and key in objects:
        return build_xml_response("Error", "<Code>PreconditionFailed</Code>", 412)
    if source := headers.get("x-amz-copy-source"):
        objects[key] = objects[parse_key(unquote(source))]
        return build_xml_response("CopyObjectResult")
    objects[key] = body
    return web.Response()


async def handle_request(request):
    if request.path == "/counts":
        return web.json_response(request_counts)
    request_counts[request.method] += 1
    body = await request.content.read()
    key = parse_key(request.path)
    await asyncio.sleep(LATENCY_SECONDS)
    if request.method == "POST":  # DeleteObjects
        for escaped_key in re.findall("<Key>(.*?)</Key>", body.decode()):
            objects.pop(unescape(escaped_key), None)
        return build_xml_response("DeleteResult")
    if not key:
        return list_objects(request.query)
    if request.method == "PUT":
        return put_object(key, body, request.headers)
    if request.method == "DELETE":
        objects.pop(key, None)
        return web.Response(status=204)
    if key not in objects:
        return build_xml_response("Error", "<Code>NoSuchKey</Code>", 404)
    return web.Response(body=memoryview(objects[key])[request.http_range], headers={"ETag": str(id(objects[key]))})


if __name__ == "__main__":
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle_request)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
