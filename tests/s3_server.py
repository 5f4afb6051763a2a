"""minio on loopback, and a proxy that makes each request slow."""

import asyncio
import contextlib
import os
import socket
import subprocess
import threading

import httpx

from processes import started, wait_for

KEY, SECRET = "lossbook-test-key", "lossbook-test/secret+1"
METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client_environment(port):
    """Dummy keys, and nothing that could lead a client to another host."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def minio(program, folder, port):
    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster", trust_env=False).is_success

    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_CALLHOME_ENABLE": "off", "MINIO_SCANNER_SPEED": "slowest", "HOME": str(folder)}
    command = [program, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    with started(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(is_ready)
        yield process


def s3_client(port):
    import s3fs

    where = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, use_listings_cache=False, skip_instance_cache=True, **where)


@contextlib.contextmanager
def slow_proxy(port, seconds):
    """Gives its own port, and a list of the first line of each request."""
    requests, loop = [], asyncio.new_event_loop()

    async def relay(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                if data.startswith(METHODS):
                    requests.append(data[: data.find(b"\r\n")].decode(errors="replace"))
                    await asyncio.sleep(seconds)
                writer.write(data)
                await writer.drain()

    async def serve(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            answers, server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
            await asyncio.gather(relay(reader, server), relay(answers, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0, limit=1 << 20, backlog=512))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield server.sockets[0].getsockname()[1], requests
    finally:
        loop.call_soon_threadsafe(server.close)
