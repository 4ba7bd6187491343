"""The database, which is the only record of anything.

Each module holds one table's queries as functions of a connection. Run them with `Database.read` or `Database.write`.
"""
