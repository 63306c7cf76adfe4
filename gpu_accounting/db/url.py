"""The login within a configuration's `url`."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError

from gpu_accounting.config import DatabaseConfig
from gpu_accounting.errors import UsageError


def login(settings: DatabaseConfig, path: str) -> DatabaseConfig:
    try:
        url = sa.make_url(settings.url or "")
    except (ArgumentError, ValueError):
        raise UsageError(f"url in {path} is not valid", "write it as SQLAlchemy documents") from None
    if url.get_backend_name() not in ("mysql", "mariadb") or not url.database:
        raise UsageError(f"url in {path} names no MariaDB or MySQL database, so there is no grant for it")
    return settings._replace(
        user=url.username,
        password=url.password,
        database=url.database,
        unix_socket=settings.unix_socket or "".join(url.normalized_query.get("unix_socket", ())),
    )
