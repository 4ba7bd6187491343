"""Label many texts, and get the labels in order."""

from inferq import Client

REVIEWS = ["Arrived early, and works well.", "It broke within a day.", "The best kettle I have owned."]

jobs = Client().map(
    (f"Review: {review}\nIs this review positive or negative?" for review in REVIEWS),
    guided_choice=["positive", "negative"],
    temperature=0,
)
for review, job in zip(REVIEWS, jobs, strict=True):
    print(job.error["message"] if job.error else job.text, review, sep="\t")
