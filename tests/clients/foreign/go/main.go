// A franz-go client for the tests. Records go in and out as lines of "KEY VALUE".
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	server = flag.String("server", "", "HOST:PORT")
	from   = flag.String("from", "", "the topic to consume")
	to     = flag.String("to", "", "the topic to produce to")
	group  = flag.String("group", "", "the consumer group")
	count  = flag.Int("count", 0, "how many records to consume")
	abort  = flag.Bool("abort", false, "abort the transaction")
	ctx    = context.Background()
)

func main() {
	flag.Parse()
	map[string]func(){"produce": produce, "consume": consume, "copy": copyInTransaction}[flag.Arg(0)]()
}

// One record at a time, so that the order of the lines is their total order.
func produce() {
	client, err := kgo.NewClient(options()...)
	check(err)
	defer client.Close()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		key, value, _ := strings.Cut(lines.Text(), " ")
		check(client.ProduceSync(ctx, kgo.KeyStringRecord(key, value)).FirstErr())
	}
}

func consume() {
	client, err := kgo.NewClient(consumerOptions(kgo.DisableAutoCommit())...)
	check(err)
	defer client.Close()
	records := take(client.PollRecords)
	for _, record := range records {
		fmt.Printf("%s %s\n", record.Key, record.Value)
	}
	check(client.CommitRecords(ctx, records...))
}

// The copies and the group's offsets are in one transaction.
func copyInTransaction() {
	session, err := kgo.NewGroupTransactSession(consumerOptions(kgo.TransactionalID(*group))...)
	check(err)
	defer session.Close()
	check(session.Begin())
	for _, record := range take(session.PollRecords) {
		check(session.ProduceSync(ctx, kgo.KeySliceRecord(record.Key, record.Value)).FirstErr())
	}
	committed, err := session.End(ctx, kgo.TransactionEndTry(!*abort))
	check(err)
	fmt.Println("committed:", committed)
}

func options() []kgo.Opt {
	return []kgo.Opt{
		kgo.SeedBrokers(*server),
		kgo.DefaultProduceTopic(*to),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)),
	}
}

func consumerOptions(more ...kgo.Opt) []kgo.Opt {
	more = append(more, kgo.ConsumeTopics(*from), kgo.ConsumerGroup(*group))
	more = append(more, kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.RequireStableFetchOffsets())
	return append(options(), more...)
}

func take(poll func(context.Context, int) kgo.Fetches) (records []*kgo.Record) {
	for len(records) < *count {
		fetches := poll(ctx, *count-len(records))
		check(fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
