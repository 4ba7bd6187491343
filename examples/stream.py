"""Print an answer as it is written."""

from inferq import Client

client = Client()
job = client.submit("Write a haiku about queues.", max_tokens=60)
# Ctrl-C cancels the job.
with client.cancelling([job]):
    for event in client.stream(job):
        print(event.content, end="", flush=True)
        if event.name == "restart":
            print("\n[starting again]")
        if event.job:
            print(f"\n[{event.job.status}]")
