"""Serves moto's STS on loopback, records the credentials that it issues, and signs logins."""

import json
import logging
import sys
import threading
from datetime import UTC
from pathlib import Path

from botocore.credentials import Credentials
from moto.moto_server.werkzeug_app import create_backend_app
from moto.sts.models import STSBackend
from werkzeug import Request, Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import run_simple

from iam import sign_payload, sign_token


def record_credentials(issued_file, lifetimes_file):
    """Patches moto to append credentials to `issued_file` and to apply `lifetimes_file`."""
    assume_role = STSBackend.assume_role
    lock = threading.Lock()

    def assume_and_record(backend, **request):
        seconds = json.loads(lifetimes_file.read_text()).get(
            request["role_arn"], request["duration"]
        )
        with lock, issued_file.open("a") as file:
            role = assume_role(backend, **{**request, "duration": seconds})
            # Whole seconds, as from AWS, so that clients and the broker see the same expiry.
            role.expiration = role.expiration.replace(microsecond=0)
            credentials = {
                "access_key": role.access_key_id,
                "secret_key": role.secret_access_key,
                "session_token": role.session_token,
                "arn": role.arn,
                "expires_ms": int(role.expiration.replace(tzinfo=UTC).timestamp()) * 1000,
            }
            file.write(json.dumps(credentials) + "\n")
        return role

    STSBackend.assume_role = assume_and_record


@Request.application
def handle_sign_request(request):
    """Responds with an AWS_MSK_IAM payload for `host`, or an OAUTHBEARER token if it is null."""
    credentials, host = Credentials(*request.json["credentials"]), request.json["host"]
    return Response(sign_token(credentials)[0] if host is None else sign_payload(credentials, host))


def main():
    port, issued_file, lifetimes_file = sys.argv[1:]
    record_credentials(Path(issued_file), Path(lifetimes_file))
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    app = DispatcherMiddleware(create_backend_app("sts"), {"/sign": handle_sign_request})
    run_simple("127.0.0.1", int(port), app, threaded=True)


if __name__ == "__main__":
    main()
