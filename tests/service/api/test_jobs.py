import json

from service.harness import assert_problem, has_exited, wait_until


def test_long_poll_returns_running_job_after_timeout(server):
    job_id = server.start_endless_job()
    assert server.get_job(job_id, wait_s=0.2)["status"] == "running"
    problem = assert_problem(server.http.get(f"/v1/jobs/{job_id}/model"), 409)
    assert "running" in problem["detail"]


def test_event_stream_follows_job_from_queued_to_succeeded(server):
    blocking_job_id = server.start_endless_job()
    job_id = server.submit_job()
    with server.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = (
            json.loads(line.removeprefix("data:"))
            for line in response.iter_lines()
            if line.startswith("data:")
        )
        assert next(events)["status"] == "queued"
        server.http.post(f"/v1/jobs/{blocking_job_id}/cancel")
        assert list(events)[-1]["status"] == "succeeded"


def test_cancel_kills_running_job_and_skips_queued_job(server):
    running_job_id = server.start_endless_job()
    queued_job_id = server.submit_job()
    job_process = server.wait_for_job_process()
    # The repeated id checks that cancellation is idempotent.
    for job_id in (queued_job_id, running_job_id, running_job_id):
        assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    wait_until(lambda: has_exited(job_process))

    next_job = server.run_job()
    assert next_job["status"] == "succeeded"
    skipped_job = server.get_job(queued_job_id)
    assert skipped_job["status"] == "cancelled"
    assert skipped_job["attempt"] == 0
    assert server.get_job(running_job_id)["status"] == "cancelled"
    response = server.http.post(f"/v1/jobs/{next_job['id']}/cancel")
    assert assert_problem(response, 409)["code"] == "job_finished"


def test_delete_kills_running_job_and_removes_its_files(server):
    job_id = server.start_endless_job()
    job_process = server.wait_for_job_process()
    assert server.http.delete(f"/v1/jobs/{job_id}").status_code == 204
    wait_until(lambda: has_exited(job_process) and not server.list_scratch_files())
    assert server.list_blobs() == []
    assert_problem(server.http.get(f"/v1/jobs/{job_id}"), 404)


def test_list_paginates_newest_first_when_cursor_job_is_deleted(server):
    running_job_id = server.start_endless_job()
    queued_job_ids = [server.submit_job() for _ in range(4)]
    first_page = server.http.get("/v1/jobs", params={"limit": 3}).json()
    server.http.delete(f"/v1/jobs/{first_page['items'][-1]['id']}")
    query = {"limit": 2, "cursor": first_page["next_cursor"]}
    last_page = server.http.get("/v1/jobs", params=query).json()
    listed_ids = [job["id"] for job in first_page["items"] + last_page["items"]]
    assert listed_ids == [*reversed(queued_job_ids), running_job_id]
    assert last_page["next_cursor"] is None
    running_jobs = server.list_items("/v1/jobs", status="running")
    assert [job["id"] for job in running_jobs] == [running_job_id]


def test_list_filters_by_name_label_and_text(server):
    server.start_endless_job()
    main_id = server.submit_job(job_name="Detector", labels=["branch=main", "commit=100%"])
    next_id = server.submit_job(job_name="Detector", labels=["branch=next"])
    classifier_id = server.submit_job(job_name="Classifier", labels=["branch=main"])
    for query, expected_ids in [
        ({"name": "Detector"}, [next_id, main_id]),
        ({"label": "branch=main"}, [classifier_id, main_id]),
        ({"label": ["branch=main", "commit=100%"]}, [main_id]),
        ({"label": "branch=main", "name": "Classifier", "status": "queued"}, [classifier_id]),
        ({"q": "detec"}, [next_id, main_id]),
        ({"q": "%"}, [main_id]),
        ({"label": "branch=none"}, []),
    ]:
        assert [job["id"] for job in server.list_items("/v1/jobs", **query)] == expected_ids
