"""Submit a job, and come back for its answer."""

from inferq import Client

client = Client()
job = client.submit("What is a job queue?", system="Answer in one sentence.", max_tokens=60)
# The id is all that is needed later, in this process or in another.
print(client.wait(job.id).text)
