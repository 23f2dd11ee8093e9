"""The secrets by which a SuperLink, its nodes and the experimenter know each other."""

import datetime
import ipaddress
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedsim.core.io import make_private_folder, write_text
from fedsim.federation.engines.flower.processes import LOOPBACK


@dataclass(frozen=True)
class Keys:
    """A folder of keys. A client's holds only the certificate and its own node key."""

    folder: Path

    @property
    def certificate(self) -> Path:
        """The server's TLS certificate."""
        return self.folder / "server.pem"

    @property
    def server_key(self) -> Path:
        """The certificate's private key."""
        return self.folder / "server.key"

    @property
    def control_token(self) -> Path:
        """The bearer token without which the SuperLink takes no app and no command."""
        return self.folder / "control.token"

    @property
    def nodes(self) -> Path:
        """Written by the SuperLink before it listens: the client of each node id, as JSON."""
        return self.folder / "nodes.json"

    def node_key(self, client: int) -> Path:
        """Return the file of a client's private key, in the OpenSSH format that Flower reads."""
        return self.folder / f"client-{client}.key"

    def create(self, *, host: str, clients: int) -> None:
        """Make the keys. Those that exist are kept, so that a resumed run's invitations hold."""
        make_private_folder(self.folder)
        write_text(self.control_token, secrets.token_urlsafe())
        if not self.certificate.exists():
            key = _new_key(self.server_key, PrivateFormat.PKCS8)
            write_text(self.certificate, _self_signed(key, host))
        for path in map(self.node_key, range(clients)):
            if not path.exists():
                _new_key(path, PrivateFormat.OpenSSH)

    def public_keys(self) -> dict[int, bytes]:
        """Return each client's public key, as a SuperNode presents it."""
        return {
            int(path.stem.removeprefix("client-")): (
                serialization.load_ssh_private_key(path.read_bytes(), None)
                .public_key()
                .public_bytes(Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
            )
            for path in self.folder.glob("client-*.key")
        }


def _new_key(path: Path, form: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    write_text(path, key.private_bytes(Encoding.PEM, form, NoEncryption()).decode())
    return key


def _self_signed(key: ec.EllipticCurvePrivateKey, host: str) -> str:
    """Clients trust this one certificate and nothing else, so no authority is needed."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedsim")])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=365),
    )
    hosts = x509.SubjectAlternativeName(map(_alternative_name, {host, LOOPBACK}))
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA384())
    return certificate.public_bytes(Encoding.PEM).decode()


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
