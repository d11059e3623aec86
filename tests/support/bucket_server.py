"""gcp-storage-emulator on loopback, with the one header that it lacks and TensorStore needs."""

import sys
import threading

from gcp_storage_emulator import server


def with_generation(handler):
    def handle(request, response, storage, *args, **kwargs):
        handler(request, response, storage, *args, **kwargs)
        if response.status < 300:
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = stored["generation"]

    return handle


for pattern, handlers in server.HANDLERS:
    if "object_id" in pattern and "GET" in handlers:
        handlers["GET"] = with_generation(handlers["GET"])
server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
threading.Event().wait()
