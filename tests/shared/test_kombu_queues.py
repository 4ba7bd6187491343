"""What inferq assumes of kombu's insides. A failure here means that kombu has changed them."""

from inferq_shared.redis.broker import Broker, make_celery, queue_of


def test_every_message_is_read_from_its_own_queue(redis_server):
    broker = Broker(redis_server.url)
    for n in range(5):
        broker.send("mine", [f"a{n}", f"b{n}"])
    broker.send("other", ["theirs"])
    assert broker.waiting_job_ids("mine") == {f"{letter}{n}" for letter in "ab" for n in range(5)}


def test_discarding_a_consumed_queue_leaves_none_of_its_keys(redis_server):
    celery, broker = make_celery(redis_server.url), Broker(redis_server.url)
    with celery.connection_for_read() as connection:
        celery.amqp.queues[queue_of("mine")](connection.default_channel).declare()
    assert redis_server.client.keys()
    broker.send("mine", ["job"])
    broker.discard("mine")
    assert redis_server.client.keys() == []
