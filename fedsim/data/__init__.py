"""The clients' private text: reading it, generating it and sharing it out."""
