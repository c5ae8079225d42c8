/* Gradients move at almost every step, and NumPy would take longer to follow than a small step. */
typedef struct {
  const int64_t *addresses; /* by region */
  int64_t *words, *present;
  int64_t inputs, count;
  const struct {
    int64_t word, region;
  } *pointers;
} symopt_feed;

/* Returns whether other inputs are present than before. */
int symopt_point_tables(const symopt_feed *feed) {
  int differs = 0;
  for (int64_t k = 0; k < feed->count; ++k)
    feed->words[feed->pointers[k].word] = feed->addresses[feed->pointers[k].region];
  for (int64_t k = 0; k < feed->inputs; ++k) {
    differs |= feed->present[k] != (feed->addresses[k] != 0);
    feed->present[k] = feed->addresses[k] != 0;
  }
  return differs;
}
