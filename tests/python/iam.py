"""Signs MSK logins with AWS's signers."""

import json
import os
from urllib.parse import parse_qsl, urlsplit

import boto3
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import CredentialProvider, Credentials

REGION = os.environ["AWS_REGION"]


class StaticCredentialProvider(CredentialProvider):
    def __init__(self, credentials):
        self.credentials = credentials

    def load(self):
        return self.credentials


def create_token_callback(role_arn, session_name):
    """Returns an `oauth_cb` for librdkafka that assumes the role again for each token."""
    sts = boto3.client("sts")

    def refresh_token(_config):
        role = sts.assume_role(RoleArn=role_arn, RoleSessionName=session_name)["Credentials"]
        keys = Credentials(role["AccessKeyId"], role["SecretAccessKey"], role["SessionToken"])
        token, expires_ms = sign_token(keys)
        # The signer reports 15 minutes even when the credentials expire sooner.
        return token, min(expires_ms / 1000, role["Expiration"].timestamp())

    return refresh_token


def sign_token(credentials):
    """Returns an OAUTHBEARER token and its expiry in milliseconds since the epoch."""
    provider = StaticCredentialProvider(credentials)
    return MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(REGION, provider)


def sign_payload(credentials, host):
    """Returns an AWS_MSK_IAM message. AWS's Python signer does not implement that mechanism."""
    request = AWSRequest("GET", f"https://{host}/", params={"Action": "kafka-cluster:Connect"})
    SigV4QueryAuth(credentials, "kafka-cluster", REGION, expires=900).add_auth(request)
    signed = {name.lower(): value for name, value in parse_qsl(urlsplit(request.url).query)}
    fields = {"version": "2020_10_22", "host": host, "user-agent": "weir-tests", **signed}
    return json.dumps(fields, separators=(",", ":"))
