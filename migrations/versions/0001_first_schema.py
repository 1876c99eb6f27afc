"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "chains",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("last_step", sa.Integer(), nullable=False),
        sa.Column("stamp", sa.Text(), nullable=False),
        sa.CheckConstraint(
            "format IN ('autotvm', 'ansor', 'meta_schedule')", name=op.f("ck_chains_format")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_chains")),
    )
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_counters")),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("package", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("engine", sa.Text(), nullable=False),
        sa.Column("requested_by", sa.Text(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.CheckConstraint("engine IN ('current', 'legacy')", name=op.f("ck_jobs_engine")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_jobs")),
    )
    with op.batch_alter_table("jobs", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("ix_jobs_package_version"), ["package", "version"], unique=False
        )

    op.create_table(
        "lines",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("text", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_lines")),
    )
    op.create_table(
        "misses",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("query", sa.JSON(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("first_seen", sa.Double(), nullable=False),
        sa.Column("last_seen", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_misses")),
    )
    with op.batch_alter_table("misses", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("ix_misses_count_last_seen"), ["count", "last_seen"], unique=False
        )

    op.create_table(
        "packages",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_packages")),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("packages", sa.JSON(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_tokens")),
        sa.UniqueConstraint("sha256", name=op.f("uq_tokens_sha256")),
    )
    op.create_table(
        "verdicts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("evidence", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("metrics", sa.JSON(), nullable=False),
        sa.Column("engine", sa.Text(), nullable=False),
        sa.Column("tvm_version", sa.Text(), nullable=True),
        sa.Column("device", sa.Text(), nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "verdict <> 'correct' OR "
            "coalesce(evidence, '') IN ('device', 'host', 'emulated', 'simulated')",
            name=op.f("ck_verdicts_correct_has_run"),
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_verdicts")),
    )
    with op.batch_alter_table("verdicts", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_verdicts_digest"), ["digest"], unique=False)
        batch_op.create_index(batch_op.f("ix_verdicts_generation"), ["generation"], unique=False)

    op.create_table(
        "entries",
        sa.Column("chain_id", sa.Integer(), nullable=False),
        sa.Column("line", sa.Integer(), nullable=False),
        sa.Column("since", sa.Integer(), nullable=False),
        sa.Column("until", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("signature", sa.BigInteger(), nullable=False),
        sa.Column("key", sa.BigInteger(), nullable=False),
        sa.Column("config", sa.BigInteger(), nullable=False),
        sa.Column("cost", sa.Double(), nullable=True),
        sa.Column("template", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("near_a", sa.BigInteger(), nullable=False),
        sa.Column("near_b", sa.BigInteger(), nullable=False),
        sa.CheckConstraint("cost >= 0", name=op.f("ck_entries_cost")),
        sa.CheckConstraint("since < until", name=op.f("ck_entries_steps")),
        sa.ForeignKeyConstraint(["chain_id"], ["chains.id"], name=op.f("fk_entries_chain_id")),
        sa.ForeignKeyConstraint(["digest"], ["lines.digest"], name=op.f("fk_entries_digest")),
        sa.PrimaryKeyConstraint("chain_id", "line", "since", name=op.f("pk_entries")),
    )
    with op.batch_alter_table("entries", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("ix_entries_chain_id_near_a"), ["chain_id", "near_a"], unique=False
        )
        batch_op.create_index(
            batch_op.f("ix_entries_chain_id_near_b"), ["chain_id", "near_b"], unique=False
        )
        batch_op.create_index(
            batch_op.f("ix_entries_chain_id_signature"), ["chain_id", "signature"], unique=False
        )

    op.create_table(
        "failures",
        sa.Column("package", sa.Text(), nullable=False),
        sa.Column("signature", sa.BigInteger(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["package"], ["packages.name"], name=op.f("fk_failures_package")),
        sa.PrimaryKeyConstraint("package", "signature", "target", name=op.f("pk_failures")),
    )
    op.create_table(
        "logs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("package", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("publisher", sa.Text(), nullable=False),
        sa.Column("tvm_version", sa.Text(), nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["package"], ["packages.name"], name=op.f("fk_logs_package")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_logs")),
        sa.UniqueConstraint(
            "package", "sha256", "model", name=op.f("uq_logs_package_sha256_model")
        ),
    )
    op.create_table(
        "retirements",
        sa.Column("package", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("retired_by", sa.Text(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["lines.digest"], name=op.f("fk_retirements_digest")),
        sa.ForeignKeyConstraint(
            ["package"], ["packages.name"], name=op.f("fk_retirements_package")
        ),
        sa.PrimaryKeyConstraint("package", "digest", name=op.f("pk_retirements")),
    )
    with op.batch_alter_table("retirements", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_retirements_generation"), ["generation"], unique=False)

    op.create_table(
        "tasks",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("records", sa.JSON(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=True),
        sa.Column("due", sa.Double(), nullable=True),
        sa.Column("verdicts", sa.JSON(), nullable=True),
        sa.CheckConstraint(
            "(state = 'running') = (holder IS NOT NULL)", name=op.f("ck_tasks_running_has_holder")
        ),
        sa.CheckConstraint("state IN ('queued', 'running', 'done')", name=op.f("ck_tasks_state")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_tasks_job_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tasks")),
    )
    with op.batch_alter_table("tasks", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_tasks_job_id"), ["job_id"], unique=False)
        batch_op.create_index(
            batch_op.f("ix_tasks_state_backend_id"), ["state", "backend", "id"], unique=False
        )

    op.create_table(
        "log_chunks",
        sa.Column("log_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("zstd", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["log_id"], ["logs.id"], name=op.f("fk_log_chunks_log_id")),
        sa.PrimaryKeyConstraint("log_id", "number", name=op.f("pk_log_chunks")),
    )
    op.create_table(
        "versions",
        sa.Column("package", sa.Text(), nullable=False),
        sa.Column("major", sa.Integer(), nullable=False),
        sa.Column("minor", sa.Integer(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("chain_id", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("records", sa.Integer(), nullable=False),
        sa.Column("last_line", sa.Integer(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("log_id", sa.Integer(), nullable=True),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("publisher", sa.Text(), nullable=False),
        sa.Column("tvm_version", sa.Text(), nullable=True),
        sa.Column("findings", sa.JSON(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("yank_reason", sa.Text(), nullable=True),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "origin <> 'import' OR log_id IS NOT NULL", name=op.f("ck_versions_import_has_bytes")
        ),
        sa.CheckConstraint(
            "origin IN ('import', 'upload', 'retire')", name=op.f("ck_versions_origin")
        ),
        sa.CheckConstraint("yank_reason <> ''", name=op.f("ck_versions_yank_has_reason")),
        sa.ForeignKeyConstraint(["chain_id"], ["chains.id"], name=op.f("fk_versions_chain_id")),
        sa.ForeignKeyConstraint(["log_id"], ["logs.id"], name=op.f("fk_versions_log_id")),
        sa.ForeignKeyConstraint(["package"], ["packages.name"], name=op.f("fk_versions_package")),
        sa.PrimaryKeyConstraint("package", "major", "minor", name=op.f("pk_versions")),
        sa.UniqueConstraint("chain_id", "step", name=op.f("uq_versions_chain_id_step")),
    )
    with op.batch_alter_table("versions", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_versions_generation"), ["generation"], unique=False)
    op.execute("INSERT INTO counters (name, value) VALUES ('generation', 0), ('publishes', 0)")
