"""The `jobs` commands, which manage the jobs on a server."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from onnxsmith_service.cli import display, options

if TYPE_CHECKING:
    from onnxsmith_service.client import Client, OnTransfer
    from onnxsmith_service.schemas.job import Job

app = Typer(
    help="List, show, cancel and download a server's jobs.\n\n"
    "Without --server or ONNXSMITH_SERVER, the server is http://127.0.0.1:8000.",
    no_args_is_help=True,
)
JobId = Annotated[str, Argument(metavar="ID", help="The job's id.")]


@app.command("list")
def list_jobs(
    *,
    status: Annotated[
        str | None, Option("--status", help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    job_name: options.JobName = None,
    labels: options.Labels = None,
    search_text: Annotated[
        str | None, Option("--search", help="Text in the id, the names or the labels.")
    ] = None,
    max_job_count: Annotated[
        int, Option("--limit", min=1, help="The maximum number of jobs to list.")
    ] = 20,
    as_json: options.AsJson = False,
    server_url: options.ServerUrl = None,
) -> None:
    """List jobs, newest first."""
    with _create_client(server_url) as client:
        matches = client.jobs(status=status, name=job_name, labels=labels, search=search_text)
        jobs = list(islice(matches, max_job_count))
    if as_json:
        display.print_json(jobs)
        return
    rows = [
        (job.id, job.status, job.created_at, job.name or job.model_name, _summarize_job(job))
        for job in jobs
    ]
    display.print_table(["ID", "STATUS", "CREATED", "NAME", "SUMMARY"], rows)


@app.command("show")
def show_job(
    job_id: JobId,
    *,
    should_wait: Annotated[bool, Option("--wait", help="Wait until the job has finished.")] = False,
    as_json: options.AsJson = False,
    server_url: options.ServerUrl = None,
) -> None:
    """Show a job."""
    with _create_client(server_url) as client:
        job = client.wait(job_id) if should_wait else client.job(job_id)
    if as_json:
        display.print_json(job)
        return
    fields = {
        "Status": job.status,
        "Name": job.name,
        "Labels": " ".join(f"{name}={value}" for name, value in job.labels.items()),
        "Model": job.model_name,
        "Candidate": job.candidate_name,
        "Created": job.created_at,
        "Finished": job.finished_at,
        "Reused from": job.reused_from,
        "Summary": _summarize_job(job),
        "Hint": job.error.hint if job.error else None,
        "Files": " ".join(file.name for file in job.files.values()),
    }
    rows = [(label, value) for label, value in fields.items() if value]
    display.print_table([job.kind.title(), job.id], rows)


@app.command("download")
def download_results(
    job_id: JobId,
    *,
    output_directory: options.OutputDirectory,
    server_url: options.ServerUrl = None,
) -> None:
    """Download a job's model and reports."""
    with display.open_progress_display() as on_progress:
        on_transfer = display.create_transfer_callback(on_progress)
        with _create_client(server_url, on_transfer) as client:
            written_paths = client.download(job_id, output_directory)
    display.print_lines(*map(str, written_paths))


@app.command("cancel")
def cancel_job(job_id: JobId, *, server_url: options.ServerUrl = None) -> None:
    """Cancel a queued or running job."""
    with _create_client(server_url) as client:
        job = client.cancel(job_id)
    display.print_lines(f"Cancelled {job.id}")


@app.command("delete")
def delete_job(job_id: JobId, *, server_url: options.ServerUrl = None) -> None:
    """Delete a job, its results, and the uploads that only it references."""
    with _create_client(server_url) as client:
        client.delete(job_id)
    display.print_lines(f"Deleted {job_id}")


def _create_client(server_url: str | None, on_transfer: OnTransfer | None = None) -> Client:
    from onnxsmith_service.client import Client

    return Client(server_url, on_transfer=on_transfer)


def _summarize_job(job: Job) -> str:
    if job.error:
        return job.error.message
    if job.summary:
        return job.summary.headline
    return "" if job.finished else job.progress.message
