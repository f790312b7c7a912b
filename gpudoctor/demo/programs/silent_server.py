"""A rank asks a server that accepts the connection and never answers."""

import http.client
import socket

from gpudoctor.demo.programs.loop import train


def fetch_config() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        connection = http.client.HTTPConnection(*server.getsockname())
        connection.request("GET", "/config")
        connection.getresponse()


train(fetch_config)
