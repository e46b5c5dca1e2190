"""Alembic's entry point. `service.storage.formats` passes it the connection."""

from alembic import context

from service.storage.register_schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
with context.begin_transaction():
    context.run_migrations()
