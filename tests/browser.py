"""The page's server in a thread, and plain HTTP to it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from queue import Queue
from threading import Event
from urllib.parse import urlsplit

from orthokeep.page import serve


class Client:
    def __init__(self, url):
        self.url, self.port = url, urlsplit(url).port

    def call(self, route, body=None, **headers):
        """Gives the status, and the JSON or the bytes. With a body, it is a POST."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Content-Type": "application/json"} | headers
        content = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", route, content, headers)
        with connection.getresponse() as response:
            content, self.headers = response.read(), response.headers
        connection.close()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(content) if is_json else content

    def __call__(self, route, body=None):
        status, content = self.call(f"/api/{route}", body)
        assert status == 200, content
        return content


@contextmanager
def serving(model, source, **options):
    urls, stop = Queue(), Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(serve, model, source, report=urls.put, stop=stop, **{"port": 0} | options)
        job.add_done_callback(lambda _: urls.put(None))
        try:
            yield Client(urls.get() or job.result())
        finally:
            stop.set()
        job.result()
