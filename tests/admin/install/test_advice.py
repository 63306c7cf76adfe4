"""What `gpu-accounting install` tells the admin: the lines for slurm.conf, and the grant."""

import subprocess

import pytest

from gpu_accounting.config import parse_config
from gpu_accounting.db import connection, migrate
from tests.support.host import BIN
from tests.support.image import CONFIG, HOOK, IU_CONFIG, Image, block
from tests.support.server import PROJECT
from tests.support.slurmdb import statements

IU = (PROJECT / "tests/support/iu_epilog").read_text()
SCRIPT = "#!/bin/sh\ntrue\n"
PROLOG, EPILOG = f"Prolog={HOOK}", f"Epilog={HOOK}"
CALL = f"[ ! -x {HOOK} ] || {HOOK}"


@pytest.fixture
def image(tmp_path, monkeypatch, capfd):
    return Image(tmp_path / "image", monkeypatch, capfd)


def advised(image, version, conf, files=()):
    image.write("/etc/slurm/slurm.conf", f"ClusterName=lab\n{conf}\n")
    for path, text in dict(files).items():
        image.write(path, text, 0o755)
    return image.install("--dry-run", *(["--slurm-version", version] if version else []))


@pytest.mark.parametrize(
    ("version", "conf", "files", "out", "put"),
    [
        ("22.05", "", {}, [], [PROLOG, EPILOG]),
        ("24.05", "prolog = /p\r\nEPILOG=/e/* # ours", {"/e/a": SCRIPT},
         ["Prolog=/p", "Epilog=/e/*"], ["Prolog=/p", PROLOG, EPILOG, "Epilog=/e/*"]),
        ("24.11", "Include more.conf", {"/etc/slurm/more.conf": 'Epilog="/my e"'},
         ['Epilog="/my e"'], [PROLOG, EPILOG, 'Epilog="/my e"']),
        ("24.11", f"{PROLOG}\nEpilog=/e\n{EPILOG}", {}, ["Epilog=/e", EPILOG], [EPILOG, "Epilog=/e"]),
        (None, f"{PROLOG}\nEpilog=/a\nEpilog=/b", {},
         ["Epilog=/a", "Epilog=/b"], [EPILOG, "Epilog=/a", "Epilog=/b"]),
        ("22.05", "Prolog=/usr/bin/record_gpu_usage\nEpilog=/e", {"/e": f"#!/bin/sh\n{CALL}\n"}, [], []),
        ("22.05", f"{PROLOG}\n{EPILOG}\nGresTypes=gpu,nic,mps\nAccountingStorageTRES=gres/gpu:a100", {},
         ["AccountingStorageTRES=gres/gpu:a100"], ["AccountingStorageTRES=gres/gpu:a100,gres/gpu,gres/mps"]),
        # The IU script: by its text, by its name on a controller that lacks it, and alone in a glob.
        ("22.05", "Epilog=/s/gpu.py", {"/s/gpu.py": IU}, ["Epilog=/s/gpu.py"], [PROLOG, EPILOG]),
        ("24.11", "Epilog=record_gpu_usage\nEpilog=/e", {},
         ["Epilog=record_gpu_usage", "Epilog=/e"], [PROLOG, EPILOG, "Epilog=/e"]),
        ("24.11", "Epilog=/e/*", {"/e/gpu": IU}, ["Epilog=/e/*"], [PROLOG, EPILOG]),
        # A glob of scripts that only the nodes have.
        ("24.11", f"{PROLOG}\nEpilog=/e/*\n{EPILOG}", {}, ["Epilog=/e/*", EPILOG], [EPILOG, "Epilog=/e/*"]),
    ],
)  # fmt: skip
def test_the_lines_put_ours_last_among_prologs_and_first_among_epilogs(image, version, conf, files, out, put):
    output = advised(image, version, conf, files)
    assert (block(output, "take out:"), block(output, "put in:")) == (out, put)
    assert "ln -s" not in output and CALL not in output
    assert ("Slurm runs the IU script" in output) == (IU in files.values() or "=record_gpu" in conf)
    if EPILOG in put and EPILOG not in out:
        assert output.index("ssh NODE") < output.index("put in:") < output.index("scontrol reconfigure")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("*", ["00-clean", "zz-reset"]), ("*.sh", ["a.sh"]), ("[0-9][0-9]-*", ["10-a", "90-b"]), ("site-*", [])],
)
def test_before_24_05_a_link_goes_to_the_right_end_of_a_glob(image, pattern, names):
    files = {f"/{directory}/{name}": SCRIPT for directory in "pe" for name in names}
    conf = f"Prolog=/p/{pattern}\nEpilog=/e/{pattern}"
    output = advised(image, "23.11", conf, files)
    assert not block(output, "put in:")
    image.install("--hook-only")
    for directory, key, end in (("p", "Prologs'", 0), ("e", "Epilogs'", -1)):
        [command] = block(output, f"{key} glob, which runs in reverse order:")
        _, _, target, link = command.split()
        (image / directory).mkdir(exist_ok=True)
        (image / link).symlink_to(target)
        listed = subprocess.check_output(
            f"echo {pattern}", shell=True, cwd=image / directory, env={}, text=True
        )
        assert (target, f"/{directory}/{listed.split()[end]}") == (HOOK, link)
    assert "On every node" not in advised(image, "23.11", conf)


def test_before_24_05_a_sites_own_script_has_to_call_ours(image):
    wrapper = f"#!/bin/sh\n# {HOOK}\n/s/inner.sh\n"
    files = {"/s/epilog": wrapper, "/s/inner.sh": "#!/bin/sh\npython3 /s/gpu.py\n", "/s/gpu.py": IU}
    output = advised(image, "23.02", "Prolog=/s/prolog\nEpilog=/s/epilog", files)
    assert block(output, "have /s/epilog run this before all else:") == [CALL]
    assert "have /s/prolog run this after all else" in " ".join(output.split())
    assert "stop /s/epilog from running /s/gpu.py" in output and not block(output, "put in:")


@pytest.mark.parametrize("line", ['"$(dirname "$0")"/record_gpu_usage', "logger record_gpu_usage failed"])
def test_a_call_that_cannot_be_followed_is_named_and_not_taken_for_ours(image, line):
    output = advised(image, "24.11", "Epilog=/e", {"/e": f"#!/bin/sh\n{line}\n"})
    assert "/e mentions a record_gpu_usage" in output and EPILOG in block(output, "put in:")


def test_the_iu_script_leaves_its_glob_only_after_slurm_has_stopped_naming_that(image):
    output = advised(image, "24.11", "Epilog=/e/*", {"/e/gpu": IU})
    assert output.index("scontrol reconfigure") < output.index("mv /e/gpu /root/")


@pytest.mark.parametrize(
    ("flags", "line"),
    [("", ["PrologFlags=Alloc"]), ("DeferBatch", ["PrologFlags=DeferBatch,Alloc"]), ("x11", [])],
)
def test_alloc_is_left_for_a_time_without_jobs(image, flags, line):
    output = advised(image, "24.11", f"PrologFlags={flags}" if flags else "")
    assert block(output, "has had none yet:") == line and block(output, "put in:") == [PROLOG, EPILOG]


@pytest.mark.parametrize(("version", "restart"), [("23.02", True), ("23.11", False), (None, True)])
def test_a_new_tres_needs_a_restart_before_23_11(image, version, restart):
    commands = block(advised(image, version, "GresTypes=gpu"), "Running jobs go on:")
    assert commands == ["scontrol reconfigure"] + ["systemctl restart slurmctld"] * restart


def test_a_configless_node_is_advised_from_slurmds_copy(image):
    assert "cannot be read from here" in image.install() and EPILOG in image.install()
    image.write("/run/slurm/conf/slurm.conf", "Epilog=/e\n")
    assert block(image.install("--slurm-version", "25.05"), "put in:") == [PROLOG, EPILOG, "Epilog=/e"]


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
def test_the_grants_make_a_login_that_works_whatever_its_names(image, make_db, kind):
    db = make_db(cluster="Big-Red", kind=kind)
    user, password = f"o'b`{db.name}", "a'b\\c\"d é; -- slurm_acct_db \\"
    text = db.settings(user, password)
    image.write(CONFIG, text, 0o600)
    image.write("/etc/slurm/slurm.conf", "ClusterName=Big-Red\n")
    for statement in migrate.statements():
        db.sql(statement)
    for _ in range(2):
        db.sql("SET SESSION sql_mode = 'NO_BACKSLASH_ESCAPES'")
        for name in ("grant", "ledger-grant"):
            for statement in statements(image.install("--print", name)):
                db.sql(statement)
    key = db.add_job(1, 100, 200)
    with connection.connect(parse_config(text, CONFIG)) as connected:
        connected.execute("UPDATE `big-red_job_table` SET admin_comment = 'written'")
        assert {"gpu_run", "big-red_step_table", "tres_table"} <= set(connected.tables())
        with pytest.raises(connection.StatementError, match="denied"):
            connected.execute("UPDATE `big-red_job_table` SET state = 0")
    assert db.comment(key) == "written"


@pytest.mark.parametrize(
    ("more", "options", "words"),
    [
        ("unix_socket = /run/s", [], "TO 'foo'@'localhost'"),
        ("", ["--login-host", "10.1.%"], "EXISTS 'foo'@'10.1.%' IDENTIFIED BY 's3cret' WITH"),
        ("ssl_ca = /ca.pem", [], "'s3cret' REQUIRE SSL WITH"),
        ("url = mysql://u:p%40x@h/a`b", [], "BY 'p@x' WITH MAX_USER_CONNECTIONS 20;\nGRANT SELECT, UPDATE"),
        ("url = mysql://u:p@h/a`b", [], "ON `a``b`.tres_table TO 'u'@'%'"),
        ("[COMMENT]\nformat = none", [], "GRANT SELECT ON `slurmDB`.`lab_job_table`"),
    ],
)
def test_the_grant_fits_the_configuration(image, more, options, words):
    image.write(CONFIG, IU_CONFIG + more, 0o600)
    assert words in image.install("--print", "grant", *options)


def test_no_login_is_made_with_the_examples_password(image):
    image.write(CONFIG, IU_CONFIG.replace("s3cret", "CHANGE-ME"), 0o600)
    assert image.install("--print", "grant", expect=2) == "" and "a password of your own" in image.errors


@pytest.mark.parametrize(("mode", "status"), [(0o644, 2), (0o600, 0)])
def test_the_password_is_not_printed_into_a_file_that_others_can_read(image, tmp_path, mode, status):
    image.write(CONFIG, IU_CONFIG, 0o600)
    with (tmp_path / "grant.sql").open("w") as file:
        (tmp_path / "grant.sql").chmod(mode)
        command = [BIN / "gpu-accounting", "install", "--root", image.root, "--print", "grant"]
        assert subprocess.run(command, stdout=file).returncode == status
    assert ("s3cret" in (tmp_path / "grant.sql").read_text()) == (status == 0)
