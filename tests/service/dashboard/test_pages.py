import html
import re

import pytest

pytestmark = pytest.mark.local


def test_job_pages_link_to_results(server):
    assert 'id="run-example"' in server.http.get("/").text
    job_id = server.submit_job()
    server.wait_for_job(job_id)
    assert f'href="/jobs/{job_id}"' in server.http.get("/").text
    page = server.http.get(f"/jobs/{job_id}").text
    assert f'href="/v1/jobs/{job_id}/model"' in page
    assert f'src="/v1/jobs/{job_id}/report.html"' in page


def test_job_pages_show_error_and_escape_model_name(server):
    job = server.run_job(b"not a model", file_name="<img src=x>.onnx")
    job_page = html.unescape(server.http.get(f"/jobs/{job['id']}").text)
    assert job["error"]["message"] in job_page
    assert job["error"]["hint"] in job_page
    for url in ("/", f"/jobs/{job['id']}", f"/jobs/{job['id']}/again"):
        page = server.http.get(url).text
        assert "&lt;img src=x&gt;.onnx" in page
        assert "<img src=x>" not in page


def test_job_list_links_to_next_page(server):
    older_job_id = server.submit_job()
    newer_job_id = server.submit_job()
    next_url = re.search(r'href="([^"]+)">Older', server.http.get("/?limit=1").text)[1]
    page = server.http.get(html.unescape(next_url)).text
    assert older_job_id in page
    assert newer_job_id not in page


def test_error_is_rendered_as_html_for_browser(server):
    response = server.http.get("/jobs/absent", headers={"accept": "text/html"})
    assert response.status_code == 404
    assert response.headers["content-type"].startswith("text/html")
    assert server.http.get("/jobs/absent").json()["detail"] in html.unescape(response.text)


@pytest.mark.parametrize("page_url", ["/", "/compare", "/workers", "/webhooks", "/docs"])
def test_page_references_only_existing_same_origin_urls(server, page_url):
    urls = re.findall(r'(?:src|href)="([^"#]+)"', server.http.get(page_url).text)
    assert len(urls) >= 3
    for url in urls:
        assert re.match("/(?!/)", url)
        assert server.http.get(url).status_code == 200


def test_workers_page_shows_oldest_jobs_of_long_queue(start_server):
    server = start_server(workers=0)
    first_job_id = server.submit_job()
    server.insert_job_copies(600, "queued")
    listed_ids = re.findall(r'<tr id="(job_\w+)"', server.http.get("/workers").text)
    assert listed_ids[:3] == [first_job_id, "job_1", "job_2"]
