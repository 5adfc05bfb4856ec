"""Each user's dashboard shows what that user may see."""

import ssl
from base64 import b64encode

from tests.dashboard.web import WITH_HTTP, get, get_json, http_of, register_job, scrape
from tests.security.secured import PASSWORD, Secured


def test_watching_shows_no_contents_and_says_what_it_lacks(tmp_path):
    def as_user(*grants):
        login = b64encode(f"{server.new_user(*grants)}:{PASSWORD}".encode()).decode()
        return {"tls": ssl.create_default_context(cafile=server.ca), "Authorization": f"Basic {login}"}

    with Secured(tmp_path, *WITH_HTTP) as server, server.connect() as log:
        web = http_of(server)
        log.append("orders", "private")
        log.append("news", "public")
        log.reset_group("g", "orders", to=0)
        log.queue("q").put("private")
        register_job(log)

        watcher = as_user("read cluster")
        assert get(web, "/", **watcher).status == 200
        assert get_json(web, "/api/status", **watcher)["counts"][0]["records"] == 2
        for name in ("topics", "groups", "objects"):
            assert get_json(web, f"/api/{name}", **watcher)["rows"]
        assert get_json(web, "/api/records", **watcher)["rows"] == []
        assert get(web, "/api/records?topic=orders", **watcher).status == 403
        assert "totals is not shown" in get_json(web, "/api/jobs", **watcher)["unreadable"][0]
        assert scrape(web, **watcher)["plait_unreadable_jobs",] == 1

        found = scrape(web, **as_user("read cluster", "read job:*"))
        assert (found["plait_unreadable_jobs",], found["plait_job_lag_records", "totals"]) == (0, 1)

        reader = as_user("read topic:news")
        assert [row["value"]["text"] for row in get_json(web, "/api/records", **reader)["rows"]] == ["public"]
        assert get(web, "/api/status", **reader).status == 403
