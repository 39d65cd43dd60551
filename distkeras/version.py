"""The release of distkeras. CHANGELOG.md says what each one asks of its users."""

VERSION = "0.2.0"
