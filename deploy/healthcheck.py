"""The image's health check. The base has no curl, and this follows the server's own variables."""

import http.client
import os
import sys

SECONDS = 8  # less than the HEALTHCHECK's timeout, so that a hang gets a message


def setting(name: str) -> str:
    return os.environ.get(f"NYBBLE_SERVE_{name}", "").strip()


def connect() -> http.client.HTTPConnection:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(setting("HOST"), setting("HOST"))
    port = int(setting("PORT")) if setting("PORT").isdecimal() else 23333
    if not setting("SSL_CERTFILE"):
        return http.client.HTTPConnection(host, port, timeout=SECONDS)
    import ssl

    # The certificate is for another name, and no key is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=SECONDS, context=context)


def main() -> None:
    connection = connect()
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"/health answers {response.status}: {response.read(500).decode(errors='replace')}")
    except (OSError, http.client.HTTPException) as error:
        sys.exit(
            f"No answer on port {connection.port}: {error}. "
            "This check sees NYBBLE_SERVE_PORT and NYBBLE_SERVE_SSL_CERTFILE, but not the flags."
        )


if __name__ == "__main__":
    main()
