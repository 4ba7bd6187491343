"""What inferq assumes of kombu's private keys. A failure here means that kombu has changed them."""

from inferq_shared.protocol.jobs import LAST_PRIORITY
from inferq_shared.redis.broker import Broker, make_celery


def test_every_message_is_counted_and_read_at_its_own_priority(redis_server):
    broker, priorities = Broker(redis_server.url), range(LAST_PRIORITY + 1)
    for priority in priorities:
        for n in range(priority + 1):
            broker.send("mine", [f"a{priority}-{n}", f"b{priority}-{n}"], priority)
    broker.send("other", ["theirs"], 0)
    assert [broker.queues.count_messages("mine", [p]) for p in priorities] == [p + 1 for p in priorities]
    assert broker.queues.count_messages("mine") == 55
    expected = {f"{letter}{p}-{n}" for letter in "ab" for p in priorities for n in range(p + 1)}
    assert broker.queues.waiting_job_ids("mine") == expected


def test_discarding_a_consumed_queue_leaves_none_of_its_keys(redis_server):
    celery, broker = make_celery(redis_server.url), Broker(redis_server.url)
    with celery.connection_for_read() as connection:
        celery.amqp.queues["mine"](connection.default_channel).declare()
    assert redis_server.client.keys()
    for priority in range(LAST_PRIORITY + 1):
        broker.send("mine", ["job"], priority)
    broker.queues.discard("mine")
    assert redis_server.client.keys() == []
